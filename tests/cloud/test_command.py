"""What `tpufit cloud run` makes of its arguments, the jobs file and the code folder."""

import base64
import io
import json
import re
import subprocess
import tarfile
from importlib import metadata
from pathlib import Path

import pytest
from support.commands import invoke, invoke_json
from support.tpu_service import PROJECT, fake_tpu_service

from tpufit import TpufitError
from tpufit.cloud import shipment
from tpufit.cloud.jobs import CloudJob
from tpufit.cloud.records import FleetRecord, JobRecord, read_reports
from tpufit.cloud.shipment import build_shipment
from tpufit.storage.bucket_path import BucketPath

ZONE = "us-central1-a"
PLACE = ("--tpu", "v5e-8", "--zone", ZONE, "--out", "gs://private/folds", "--project", PROJECT)
FIXTURE = Path(__file__).parents[1] / "fixtures" / "fleet-1"
JOBS = """\
# Five folds, two at a time.
FOLD=0 train.py --epochs 3   # it's the first
NOTE="a #b" tpufit train train.py:large --batch-size=64

gs://private/packed --out mine
"""


@pytest.fixture(autouse=True)
def api(bucket):
    with fake_tpu_service({(ZONE, False): 1}) as api:
        yield api


@pytest.fixture
def nothing_shipped(monkeypatch):
    """Packing tpufit takes most of a command's time."""
    empty = shipment.Shipment(b"code", None, [], [], [])
    monkeypatch.setattr(shipment, "build_shipment", lambda *scripts, **needs: empty)


def requests(*arguments):
    return invoke_json("cloud", "run", *PLACE, "--dry-run", *arguments)["requests"]


def node_of(request):
    return request["queuedResource"]["tpu"]["nodeSpec"][0]["node"]


def config_of(request):
    script = node_of(request)["metadata"]["startup-script"]
    return json.loads(base64.b64decode(re.search(r"config.json <<\S+\n([^-]+)END-", script)[1]))


def error_of(*arguments, exit_code=2):
    error = invoke_json("cloud", *arguments, exit_code=exit_code)["error"]
    return f"{error['code']}: {error['message']} {error['fix']}"


def test_a_dry_run_shows_the_request_and_contacts_nothing(bucket, api):
    api.outage = {"code": 7, "message": "Nothing may arrive here."}
    (request,) = requests("train.py:job", "--spot", "--service-account", "sa@p.example")
    assert request["parent"] == f"projects/{PROJECT}/locations/{ZONE}"
    assert request["queuedResource"]["spot"] == {}
    node = node_of(request)
    assert (node["acceleratorType"], node["runtimeVersion"]) == (
        "v5litepod-8",
        "v2-alpha-tpuv5-lite",
    )
    assert node["serviceAccount"] == {"email": "sa@p.example"}
    assert "Nothing was sent" in invoke("cloud", "run", "train.py", *PLACE, "--dry-run").stdout
    assert not bucket.requests


@pytest.mark.usefixtures("nothing_shipped")
def test_further_datasets_reach_the_trainer():
    datasets = ["gs://private/packed", "gs://private/pseudo"]
    assert config_of(requests(*datasets)[0])["arguments"][:2] == datasets
    Path("jobs.txt").write_text(datasets[0])
    assert "command line too" in error_of("run", datasets[1], "--jobs", "jobs.txt", *PLACE)


@pytest.mark.usefixtures("nothing_shipped")
def test_the_network_options_reach_the_request():
    assert node_of(requests("train.py")[0])["networkConfig"] == {"enableExternalIps": True}
    shared = "projects/host/regions/us-central1/subnetworks/tpus"
    (request,) = requests("train.py", "--internal-ips", "--network", "lab", "--subnetwork", shared)
    expected = {"enableExternalIps": False, "network": "lab", "subnetwork": shared}
    assert node_of(request)["networkConfig"] == expected


@pytest.mark.usefixtures("nothing_shipped")
def test_a_dry_run_warns_of_the_default_quotas():
    command = ("cloud", "run", "train.py", *PLACE, "--dry-run")
    assert "serving quota" in invoke(*command).stderr
    assert "16 external IP addresses" in invoke(*command, "--tpu", "v3-128").stderr
    assert "Warning" not in invoke(*command, "--tpu", "v3-64").stderr


@pytest.mark.parametrize(
    ("arguments", "exit_code", "said"),
    [
        (["--tpu", "v5e-64"], 75, "16 hosts, and IN_USE_ADDRESSES is 8 in us-central1"),
        (["--internal-ips"], 2, "they could reach nothing"),
        (["--subnetwork", "typo"], 2, "no subnetwork typo in us-central1"),
        (["--subnetwork", "default", "--network", "lab"], 2, "is in default, not lab"),
    ],
)
@pytest.mark.usefixtures("nothing_shipped")
def test_a_network_that_cannot_serve_costs_no_tpu(bucket, api, arguments, exit_code, said):
    command = ("run", "train.py", *PLACE, "--out", f"{bucket.url}/run", *arguments)
    assert said in error_of(*command, exit_code=exit_code)
    assert not api.created


@pytest.mark.parametrize("may_read", [True, False])
@pytest.mark.usefixtures("nothing_shipped")
def test_a_subnetwork_brings_its_network_and_an_unread_one_is_tried(bucket, api, may_read):
    api.add_subnetwork("tpus", "lab", nat=True)
    api.may_read_compute = may_read
    api.refusals.append(("resource", {"code": 3, "message": "The zone has no such type."}))
    api._delete = lambda name, *details: {"name": api.resources.pop(name).name}
    command = ("cloud", "run", "train.py", *PLACE, "--out", f"{bucket.url}/run", "--no-check")
    result = invoke(*command, "--poll", 0.05, "--internal-ips", "--subnetwork", "tpus")
    network = api.created[0].node["networkConfig"]["network"]
    assert network == (f"projects/{PROJECT}/global/networks/lab" if may_read else "")
    assert ("Warning" in result.stderr) != may_read


@pytest.mark.usefixtures("nothing_shipped")
def test_a_backbone_may_have_the_name_of_a_folder_here():
    Path("facebook/dinov2-small").mkdir(parents=True)
    options = ("--backbone", "facebook/dinov2-small", "--dry-run")
    result = invoke("cloud", "run", "gs://private/packed", *PLACE, *options)
    assert result.exit_code == 0 and "a published model of that name" in result.stderr


def test_each_tier_keeps_to_its_zones_and_count():
    Path("jobs.txt").write_text("".join(f"FOLD={fold} train.py\n" for fold in range(3)))
    limits = ("--on-demand", 1, "--spot-count", 2, "--spot-zone", "europe-west4-b")
    found = requests("--jobs", "jobs.txt", *limits)
    places = [(one["parent"].rpartition("/")[2], "spot" in one["queuedResource"]) for one in found]
    assert places == [(ZONE, False), ("europe-west4-b", True), ("europe-west4-b", True)]


@pytest.mark.parametrize(
    "content",
    [JOBS.encode(), JOBS.replace("\n", "\r\n").encode("utf-8-sig"), JOBS.encode("utf-16")],
    ids=["plain", "notepad", "powershell"],
)
def test_a_jobs_file(content):
    Path("jobs.txt").write_bytes(content)
    configs = [config_of(one) for one in requests("--jobs", "jobs.txt", "--epochs", 9)]
    out = "--out=gs://private/folds"
    assert [(config["environment"], *config["arguments"]) for config in configs] == [
        ({"FOLD": "0"}, "./train.py:job", "--epochs=3", f"{out}/train-fold-0"),
        (
            {"NOTE": "a #b"},
            *("./train.py:large", "--epochs=9", "--batch-size=64"),
            f"{out}/train-large-note-a-b-batch-size-64",
        ),
        ({}, "gs://private/packed", "--epochs=9", f"{out}/mine"),
    ]


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("train.py --epochs 2", "line 1 trains into gs://private/folds/train too"),
        ("train.py --epoks 2", "--epoks"),
        ("train.py --epochs many", "Invalid value for '--epochs'"),
        ("train.py --backbone 'open", "no closing quotation"),
        ("train.py --time-limit 1h", "--time-limit is not for jobs in the cloud"),
        ("train.py --out ../elsewhere", "not a usable"),
        ("missing.py:job", "missing.py does not exist"),
        (".", "on this machine"),
        ("gs://private/packed pseudo", "A TPU cannot read pseudo"),
        ("gs://private/packed --init-from .", "on this machine"),
        ("gs://private/packed --weights .", "on this machine"),
        ("gs://private/packed --backbone .", "on this machine"),
        ("gs://private/packed --metric train.py:brier", "takes none of your files"),
    ],
)
def test_a_bad_line_is_named(line, said):
    Path("jobs.txt").write_text(f"train.py\n{line}\n")
    error = error_of("run", "--jobs", "jobs.txt", *PLACE)
    assert "jobs.txt, line 2" in error
    assert said in error


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["--out", "runs/local"], "gs://BUCKET/FOLDER"),
        (["--zone", "us-central1"], "not a zone"),
        (["--tpu", "tpu7x-8"], "v2 to v6e"),
        (["--on-demand", 0], "Both counts are 0"),
        (["--project", "a/b"], "not a project id"),
        (["--network", "My Net"], "--network is 'My Net'"),
        (["--subnetwork", "regions/us-east1/subnetworks/a"], "a zone is in us-central1"),
        ([], "no-bucket"),
    ],
)
@pytest.mark.usefixtures("nothing_shipped")
def test_bad_arguments_cost_no_tpu(api, arguments, said):
    assert said in error_of("run", "train.py", *PLACE, *arguments)
    assert not api.created


def test_a_denied_bucket_or_zone_costs_no_tpu(bucket, api):
    command = ("run", "train.py", *PLACE, "--out", f"{bucket.url}/run", "--no-check")
    assert "Location asia-east1-c" in error_of(*command, "--zone", "asia-east1-c")
    bucket.fail("POST", 403, message="ada@uni.example does not have access")
    assert "ada@uni.example may not write" in error_of(*command)
    assert not api.created


def test_a_refusal_that_will_not_pass_ends_the_command(bucket, api):
    api.refusals.append(("operation", {"code": 3, "message": "The zone has no such type."}))
    command = (
        "run",
        "train.py",
        *PLACE,
        "--out",
        f"{bucket.url}/run",
        "--no-check",
        "--poll",
        0.05,
    )
    assert "cloud-refused: The Cloud TPU API: The zone has no such type." in error_of(*command)


def test_the_job_is_checked_as_shipped(bucket, api):
    Path(".env").touch()
    Path("train.py").write_text("open('.env')\n")
    error = error_of("run", "train.py", *PLACE, "--out", f"{bucket.url}/run")
    assert "No such file or directory: '.env'" in error
    assert "No TPU was asked for" in error
    assert not api.created


def test_status_logs_and_down_need_a_clear_subject(bucket):
    assert "--all" in error_of("down")
    for command in ("status", "logs", "down"):
        assert "not-a-fleet" in error_of(command, f"{bucket.url}/typo")
    assert invoke("cloud", "status").stdout == "tpufit holds no TPUs there.\n"


def test_code_is_shipped_and_data_and_secrets_are_not(monkeypatch):
    files = {
        "train.py": "import json, helpers, tpufit\nfrom PIL import Image\n",
        "helpers/__init__.py": "def f():\n    import hypothesis.strategies\n",
        "unused.py": "import pytest\n",
        "requirements.txt": "Keras>=3.13\n",
        ".gitignore": "scratch/\n",
        "scratch/notes.txt": "",
        "key.json": '{"private_key": "-----BEGIN PRIVATE KEY-----"}',
        "kaggle.json": "{}",
        "env/pyvenv.cfg": "",
        "packed/dataset.json": "",
        "big.npy": "0" * 2000,
    }
    for name, text in files.items():
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text(text)
    subprocess.run(["git", "init", "--quiet"], check=True)
    monkeypatch.setattr(shipment, "_LARGEST_FILE", 1000)
    scripts = [Path("train.py").resolve()]
    shipped = build_shipment(scripts)
    assert shipped.files == ["helpers/__init__.py", "requirements.txt", "train.py", "unused.py"]
    assert len(shipped.left_out) == 6
    with tarfile.open(fileobj=io.BytesIO(shipped.content)) as archive:
        assert "library/tpufit/training/fit.py" in archive.getnames()
    pinned = dict(pin.split("==") for pin in shipped.requirements)
    assert pinned["jax[tpu]"] == metadata.version("jax")
    assert {"hypothesis", "gcsfs", "orbax-checkpoint"} <= pinned.keys()
    assert not {"keras", "pytest", "tpufit", "helpers"} & pinned.keys()
    monkeypatch.setattr(shipment, "_MOST_FILES", 2)
    with pytest.raises(TpufitError, match="folder of its own"):
        build_shipment(scripts)


def test_version_1_of_the_records_is_read_and_a_later_one_refused(bucket):
    run = BucketPath.of(f"{bucket.url}/run")
    for file in FIXTURE.rglob("*.json"):
        (run / ".cloud" / file.relative_to(FIXTURE).as_posix()).upload(file)
    record = JobRecord.read(run)
    assert (record.state, record.attempt, record.preemptions) == ("placed", 2, 1)
    assert read_reports(run, record)[0].step == 120
    assert FleetRecord.read(run).zones == [ZONE]
    (run / ".cloud/fleet.json").write(b'{"version": 2}')
    assert "format-too-new" in error_of("status", run)


def test_a_pytorch_job_gets_the_torch_that_it_was_checked_with(tmp_path):
    def pinned(*scripts, **options):
        return dict(pin.split("==") for pin in build_shipment(scripts, **options).requirements)

    (script := tmp_path / "train.py").write_text("def build():\n    import transformers")
    assert pinned(script)["torch"] == metadata.version("torch").partition("+")[0]
    assert "safetensors" in pinned(script) and "timm" not in pinned(script)
    assert {"timm", "torchvision", "transformers"} <= pinned(names_backbone=True).keys()
    assert "torch" not in pinned()


def test_a_recipe_gets_torch_for_a_tokenizers_model_or_from_a_script(bucket, tmp_path):
    (script := tmp_path / "train.py").write_text("job = tpufit.recipes.recipe_for('gs://b/p')")
    assert any(pin.startswith("transformers==") for pin in build_shipment([script]).requirements)
    dataset = BucketPath.of(f"{bucket.url}/packed")
    job = CloudJob(
        name="a", run=dataset, script=None, target=str(dataset), options={}, environment={}
    )
    assert not job.needed_modules(asks_bucket=True)
    (dataset / "dataset.json").write(b'{"features": {"kind": "text", "tokenizer_json": "{}"}}')
    assert job.needed_modules(asks_bucket=True) == {"transformers"}
    (dataset / "dataset.json").write(b'{"features": {"kind": "audio"}}')
    assert job.needed_modules(asks_bucket=True) == {"av"}


def test_lora_gets_its_packages_even_from_a_machine_that_lacks_them(monkeypatch):
    def shipped(*words):
        return invoke_json("cloud", "run", *PLACE, "--dry-run", *words)["requirements"]

    Path("train.py").write_text("model = tpufit.recipes.LanguageModel(chats, lora=4)")
    assert f"peft=={metadata.version('peft')}" in shipped("train.py")
    monkeypatch.setattr(shipment, "_installed", lambda name: None)
    assert {"peft", "torch", "transformers"} <= {*shipped("gs://private/chats", "--lora", 4)}
