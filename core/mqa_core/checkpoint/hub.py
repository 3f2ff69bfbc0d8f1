"""Download from the Hugging Face hub, and report each failure as one message."""

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path

from mqa_core.checkpoint.file_names import CONFIG_FILE
from mqa_core.errors import InputError, RunError, summarize_error
from mqa_core.reporting import is_quiet, logger

ADAPTER_ADVICE = "If it is an adapter, merge it into its base model first."
_MAX_TIMEOUT_SECONDS = 86400


def limit_hub_timeout() -> AbstractContextManager[object]:
    """A proxy's setup may set HF_HUB_ETAG_TIMEOUT to decades, but the HTTP client overflows at 2**31 milliseconds."""
    from unittest.mock import patch

    from huggingface_hub import constants

    return patch.object(constants, "HF_HUB_ETAG_TIMEOUT", min(constants.HF_HUB_ETAG_TIMEOUT, _MAX_TIMEOUT_SECONDS))


@contextmanager
def _access_hub(name: str, show_progress: bool) -> Iterator[None]:
    from huggingface_hub import constants, errors, utils

    hide_progress = (is_quiet() or not show_progress) and not utils.are_progress_bars_disabled()
    try:
        with limit_hub_timeout(), utils.disable_progress_bars() if hide_progress else nullcontext():
            yield
    except errors.GatedRepoError:
        raise InputError(f"{name} is gated. Accept its terms on huggingface.co, then run `hf auth login`.") from None
    except errors.RevisionNotFoundError:
        raise InputError(f"{name} has no such --revision.") from None
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        raise InputError(
            f"{name} is neither a directory nor a model on the hub. Check the spelling, and log in if it is private."
        ) from None
    except errors.RemoteEntryNotFoundError:
        raise InputError(f"{name} has no {CONFIG_FILE} on the hub, so it is no checkpoint. {ADAPTER_ADVICE}") from None
    except (errors.LocalEntryNotFoundError, errors.HfHubHTTPError) as error:
        cause = error.__cause__ or error
        status = "refused the request" if isinstance(cause, errors.HfHubHTTPError) else "cannot be reached"
        detail = str(cause).strip().partition("\n")[0]
        raise InputError(f"{name} is not a directory, is not cached in full, and the hub {status}: {detail}") from None
    except Exception as error:  # The HTTP client and Xet each raise their own types.
        raise RunError(
            f"Downloading {name} into {constants.HF_HUB_CACHE} failed: {summarize_error(error)}. "
            "Run the command again to resume."
        ) from error


def download_config(name: str, revision: str | None) -> Path:
    """Return the snapshot directory, whose name is the commit."""
    from huggingface_hub import hf_hub_download

    with _access_hub(name, show_progress=False):
        return Path(hf_hub_download(name, CONFIG_FILE, revision=revision)).parent


def download_files(
    name: str, commit: str, patterns: Iterable[str], required: bool = True, show_progress: bool = True
) -> None:
    """If the files are not `required` and the hub is unreachable, the cached ones suffice, as in transformers."""
    from huggingface_hub import errors, snapshot_download

    with _access_hub(name, show_progress):
        try:
            snapshot_download(name, revision=commit, allow_patterns=list(patterns))
        except errors.LocalEntryNotFoundError:
            if required:
                raise
            logger.warning(f"The hub cannot be reached. Files of {name} that are not cached are left out.")
