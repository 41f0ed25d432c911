"""The gcsfs client, and its failures in words that say what to do."""

import contextlib
import logging
import re
from collections.abc import Iterator
from typing import Any, Literal

from tpufit.errors import EXIT_RESUMABLE, TpufitError, import_extra

Access = Literal["read", "write"]

_ROLES = {"read": "roles/storage.objectViewer", "write": "roles/storage.objectAdmin"}
_ACCOUNT = re.compile(r"[\w.+-]+@[\w-]+(?:\.[\w-]+)+")

# gcsfs logs a traceback for each failure that it then raises.
logging.getLogger("gcsfs").addHandler(logging.NullHandler())


def filesystem() -> Any:
    """A client with the user's default credentials. It retries transient errors six times."""
    core = import_extra("gcsfs.core", "gcs", "A gs:// path")
    # A cached listing would miss what other processes write.
    return core.GCSFileSystem(use_listings_cache=False)


def stop_caching_listings() -> None:
    """Make the client that Orbax creates for itself see other hosts' writes."""
    config = import_extra("fsspec.config", "gcs", "A gs:// path")
    config.conf.setdefault("gcs", {}).setdefault("use_listings_cache", False)


@contextlib.contextmanager
def explaining(url: str, access: Access) -> Iterator[None]:
    """Turn the client's errors into ours. A missing object and a lost race pass through."""
    try:
        yield
    except Exception as error:  # gcsfs passes on the errors of four libraries.
        if (explained := explain(error, url, access)) is None:
            raise
        raise explained from error


def explain(error: BaseException, url: str, access: Access) -> TpufitError | None:
    library = type(error).__module__.partition(".")[0]
    text, status = str(error), getattr(error, "code", None)
    if text.startswith(("Forbidden", "PERMISSION_DENIED", "UNAUTHENTICATED")) or status == 401:
        return _denied(url, access, text)
    if type(error).__name__ in ("NonRetryableError", "RefreshError"):
        return _denied(url, access, "Invalid Credentials")
    if text.startswith(("Bad Request", "Bucket is requester pays")) or status == 400:
        return TpufitError("bucket-refused", f"{url} was refused: {text}", "Check the path.")
    is_remote = library in ("gcsfs", "aiohttp", "requests", "google")
    if status == 416:
        return TpufitError("damaged-dataset", f"{url} has been cut short.", "Upload it again.")
    if (
        (is_remote and type(error).__name__ != "GenerationMismatchError")
        or isinstance(error, TimeoutError | ConnectionError)
        or text.startswith(("UNAVAILABLE", "DEADLINE_EXCEEDED", "ABORTED: All"))
    ):
        return unavailable(url, f"{type(error).__name__}: {text}".splitlines()[0][:300])
    return None


def unavailable(url: str, reason: str) -> TpufitError:
    return TpufitError(
        "bucket-unavailable",
        f"{url} could not be reached, after several tries: {reason}",
        "What the bucket held is intact. Check the network and run the same command again.",
        EXIT_RESUMABLE,
    )


def _denied(url: str, access: Access, response: str) -> TpufitError:
    credentials = filesystem().credentials.credentials
    named = _ACCOUNT.search(response.split("\n", 1)[-1])
    account = named[0] if named else getattr(credentials, "service_account_email", None)
    log_in = "gcloud auth application-default login"
    if "Invalid Credentials" in response:
        message = f"The credentials of {account or 'this machine'} were rejected for {url}."
        return TpufitError("bucket-denied", message, f"Log in again: {log_in}")
    role = _ROLES[access]
    if account is None and credentials is None:
        return TpufitError(
            "bucket-denied",
            f"No Google credentials were found, and an anonymous caller may not {access} {url}.",
            f"Log in as an account that has {role} on the bucket: {log_in}",
        )
    kind = "serviceAccount" if str(account).endswith("gserviceaccount.com") else "user"
    return TpufitError(
        "bucket-denied",
        f"{account or 'Your account'} may not {access} {url}: it lacks {role}.",
        "The bucket's owner can grant it: gcloud storage buckets add-iam-policy-binding "
        f"gs://{url.split('/')[2]} --member={kind}:{account or 'EMAIL'} --role={role}",
    )
