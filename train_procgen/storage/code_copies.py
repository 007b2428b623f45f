"""A run's copy of the user's code, in code/FINGERPRINT/. It is read, and never imported."""

import logging
from pathlib import Path
from typing import Any

from train_procgen.settings.fingerprint import DIGITS
from train_procgen.settings.user_code import UserCode
from train_procgen.storage.checkpoint import Checkpoint
from train_procgen.storage.files import make_folder, write_whole
from train_procgen.storage.record import RunRecord, record_beside

log = logging.getLogger(__name__)


def copy_code(folder: Path, code: UserCode) -> None:
    """Keep the files that the fingerprints were taken from. A copy is never overwritten."""
    for fingerprints in code.fingerprints.values():
        for digest, sources in fingerprints.values():
            for module, source in sources.items():
                if not (copy := folder / "code" / digest / f"{module}.py").exists():
                    make_folder(copy.parent)
                    write_whole(copy, source)


def with_todays_fingerprints(folder: Path, record: RunRecord, code: UserCode) -> RunRecord:
    """Replace a fingerprint that another rule gave, if the run's copy agrees with `code`."""
    own = {flag: dict(digests) for flag, digests in (record.spec.config.code or {}).items()}
    for flag, digests in code.digests().items():
        for name, digest in digests.items():
            stored = record.spec.config.network if flag == "network" else name
            if len(before := own.get(flag, {}).get(stored, digest)) != DIGITS:
                copies = folder / "code" / before
                is_copied = (copies / f"{name.partition(':')[0]}.py").exists()
                copied = code.fingerprint(flag, name, copies) if is_copied else None
                if copied and copied.digest == digest:
                    own[flag][stored] = digest
    return record.with_settings(code=own or None)


def vouched_settings(path: Path, checkpoint: Checkpoint, code: UserCode) -> dict[str, Any]:
    """A checkpoint's settings, with the fingerprints that `code` must have in order to play it.

    Those are its run's, which may have accepted a change since. Outside a run folder there is no
    copy, so a fingerprint that was taken by another rule cannot be checked.
    """
    if (record := record_beside(path)) and not record.disagreements(checkpoint):
        renewed = with_todays_fingerprints(path.parent.parent, record, code)
        return checkpoint.settings | {"code": renewed.spec.config.code}
    stored = checkpoint.settings.get("code") or {}
    known = {f: its for f, its in stored.items() if {*map(len, its.values())} == {DIGITS}}
    if (stored.keys() - known.keys()) & code.digests().keys():
        log.warning(f"{path} has no copy of your code beside it, so a change would go unnoticed")
    return checkpoint.settings | {"code": known}
