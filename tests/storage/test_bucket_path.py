import random
import sys
from pathlib import Path

import pytest

from tpufit import TpufitError
from tpufit.storage.bucket_path import BucketPath

DENIAL = (
    "trainer@demo.iam.gserviceaccount.com does not have storage.objects.get access to the "
    "Google Cloud Storage object."
)


@pytest.mark.parametrize("path", ["gs://data/a/b", "gs://data/a//b/", Path("gs://data/a/b")])
def test_a_path_is_recognised_even_after_pathlib_has_changed_it(path):
    assert str(BucketPath.of(path)) == "gs://data/a/b"


@pytest.mark.parametrize("path", ["runs/gs://x", "gs", Path("/gs:/data"), ("gs://data",), None])
def test_anything_else_is_local(path):
    assert BucketPath.of(path) is None


@pytest.mark.parametrize(
    "path", ["gs://", "gs://Data/run", "gs://data/run#1", "gs://data/../x", "s3://data/run"]
)
def test_unusable_paths_are_refused_and_not_made_into_local_folders(path):
    with pytest.raises(TpufitError, match="gs://BUCKET/FOLDER"):
        BucketPath.of(path)


@pytest.mark.parametrize("content", [b"", b"ends in\r", b"\r\n\xff\n", bytes(range(256))])
def test_bytes_come_back_unchanged(root, content, tmp_path):
    stored = (root / "naïve file").write(content)
    (root / "naïve file").download(tmp_path / "copy", stored)
    assert (tmp_path / "copy").read_bytes() == content
    assert root.objects() == {"naïve file": stored}


def test_a_listing_keeps_to_its_folder(root):
    for name in ("run/a", "run/deep/b", "run2/c"):
        (root / name).write(b"x")
    assert set((root / "run").objects()) == {"a", "deep/b"}


@pytest.mark.parametrize("effect", [429, 500, 503, "hang-up", "lost-reply", "cut"])
def test_transient_faults_are_retried(bucket, root, effect, tmp_path):
    uploads = bucket.fail("POST /upload", effect, times=2)
    downloads = bucket.fail("GET /download", effect, times=2)
    stored = (root / "file").write(b"0123456789")
    (root / "file").download(tmp_path / "copy", stored)
    assert (tmp_path / "copy").read_bytes() == b"0123456789"
    assert uploads.times == downloads.times == 0


def test_a_download_that_changed_on_the_way_is_fetched_again_or_refused(bucket, root, tmp_path):
    stored = (root / "file").write(b"0123456789")
    bucket.fail("GET /download", "flip", times=1)
    (root / "file").download(tmp_path / "good", stored)
    assert (tmp_path / "good").read_bytes() == b"0123456789"
    bucket.fail("GET /download", "flip")
    with pytest.raises(TpufitError, match="checksum"):
        (root / "file").download(tmp_path / "bad", stored)
    assert [path.name for path in tmp_path.iterdir()] == ["good"]


def test_an_outage_is_resumable(bucket, root):
    bucket.fail(".", 503)
    with pytest.raises(TpufitError) as caught:
        root.objects()
    assert (caught.value.code, caught.value.exit_code) == ("bucket-unavailable", 75)


@pytest.mark.parametrize("size", [100, 9 << 20])
def test_a_failed_upload_leaves_the_good_object(bucket, root, tmp_path, size):
    (root / "file").write(b"good")
    content = random.Random(0).randbytes(size)
    (tmp_path / "new").write_bytes(content)
    fault = bucket.fail("multipart|upload_id", "hang-up")
    with pytest.raises(TpufitError):
        (root / "file").upload(tmp_path / "new")
    assert bucket.contents() == {"file": b"good"}
    fault.times = 0
    (root / "file").upload(tmp_path / "new")
    assert bucket.contents() == {"file": content}


def test_a_denial_names_the_account_and_the_role(bucket, root):
    bucket.fail(".", 403, message=DENIAL)
    with pytest.raises(TpufitError, match=r"lacks roles/storage\.objectViewer") as caught:
        (root / "me@home.example").read()
    assert "--member=serviceAccount:trainer@demo.iam.gserviceaccount.com" in caught.value.fix
    with pytest.raises(TpufitError, match=rf"write {root}/run: it lacks roles/storage.objectAdmin"):
        (root / "run").require_writable()


def test_no_credentials_says_how_to_log_in(bucket, root):
    bucket.fail(".", 401, message="Anonymous caller does not have storage.objects.list access.")
    with pytest.raises(TpufitError, match="gcloud auth application-default login"):
        root.objects()


def test_a_missing_bucket_is_not_created(bucket):
    missing = BucketPath("no-such-bucket", "run")
    for attempt in (missing.objects, missing.require_writable):
        with pytest.raises(TpufitError) as caught:
            attempt()
        assert caught.value.code == "no-bucket"


def test_a_public_bucket_is_pointed_out(bucket, root, capsys):
    root.warn_if_public()
    assert not capsys.readouterr().err
    bucket.grant("allUsers", "roles/storage.objectViewer")
    root.warn_if_public()
    assert "open to allUsers" in capsys.readouterr().err


def test_the_missing_extra_is_named(root, monkeypatch):
    monkeypatch.setitem(sys.modules, "gcsfs.core", None)
    with pytest.raises(TpufitError, match=r"\[gcs\]"):
        root.objects()
