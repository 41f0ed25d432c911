"""Which files make up one volume: a file, a folder of slices, or a patient's sequences."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from tpufit.features.bad_files import decoding, unless_bad
from tpufit.features.dicom_files import frame_count, identifier, read_header
from tpufit.features.listing import (
    ARRAY_SUFFIXES,
    NIFTI_SUFFIXES,
    dicom_among,
    suffix_of,
    without_suffix,
)

_SEQUENCE_NAME = re.compile(r"t[12](?!\d)[a-z_*-]{0,8}|flair|dwi|adc|swi|pdw?|ct|pet", re.I)
_MOST_CHANNELS = 16


@dataclass(frozen=True)
class DicomSeries:
    """The files of one series. `path` is their folder, or the file if it stands alone."""

    path: Path
    files: tuple[Path, ...]

    HOLDS_THE_GIL = True

    def __str__(self) -> str:
        return str(self.path)


Scan = Path | DicomSeries


@dataclass(frozen=True)
class Sequences:
    """A folder with a scan for each channel; None where that scan is missing."""

    path: Path
    scans: tuple[Scan | None, ...]

    @property
    def HOLDS_THE_GIL(self) -> bool:
        return any(isinstance(scan, DicomSeries) for scan in self.scans)

    def __str__(self) -> str:
        return str(self.path)


def path_of(raw: Scan | Sequences) -> Path:
    return raw if isinstance(raw, Path) else raw.path


def find_scans(files: Sequence[Path]) -> list[Scan]:
    scans: list[Scan] = []
    slices: defaultdict[Path, list[Path]] = defaultdict(list)
    dicom = dicom_among(files)
    for file in files:
        if suffix_of(file.name) in ARRAY_SUFFIXES | NIFTI_SUFFIXES:
            scans.append(file)
        elif file in dicom:
            slices[file.parent].append(file)
    apart = {folder: _stand_alone(each) for folder, each in slices.items() if len(each) > 1}
    # A folder with a single file is taken the way the others are.
    mostly_apart = sum(apart.values()) > len(apart) / 2
    if slices and not apart:
        mostly_apart = _are_pictures([each[0] for each in slices.values()])
    for folder, each in slices.items():
        if apart.get(folder, mostly_apart):
            scans += [DicomSeries(file, (file,)) for file in each]
        else:
            scans.append(DicomSeries(folder, tuple(each)))
    return sorted(scans, key=lambda scan: path_of(scan).parts)


def _stand_alone(files: list[Path]) -> bool:
    """Whether each file of a folder is a whole scan, as radiographs and multi-frame files are."""
    headers = []
    for file in dict.fromkeys((files[0], files[len(files) // 2], files[-1])):
        with unless_bad(), decoding(file, "DICOM"):
            if "Rows" in (header := read_header(file)) and frame_count(header):
                headers.append(header)

    def all_differ(tag: str) -> bool:
        return len({identifier(header, tag) for header in headers}) == len(headers)

    if len(headers) < 2 or not all_differ("SeriesInstanceUID"):
        return False
    if all(frame_count(header) > 1 for header in headers) or all_differ("PatientID"):
        return True
    return all_differ("StudyInstanceUID") and not all(
        "ImagePositionPatient" in header for header in headers
    )


def _are_pictures(files: list[Path]) -> bool:
    """Whether lone files are 2D images with names of their own, as in STUDY/SERIES/IMAGE.dcm."""
    with unless_bad(), decoding(files[0], "DICOM"):
        header = read_header(files[0])
        is_flat = frame_count(header) == 1 and "MOSAIC" not in (header.get("ImageType") or ())
        return is_flat and len({file.name for file in files}) == len(files)
    return False


def channel_name(scan: Scan) -> str:
    """`FLAIR` for `007/FLAIR/`, `007/FLAIR.nii.gz` and `007/007_FLAIR.nii.gz`."""
    path = path_of(scan)
    name = without_suffix(path.name)
    short = re.sub(rf"^{re.escape(path.parent.name)}[_.-]", "", name)
    return short or name


def guess_channels(scans: Sequence[Scan], root: Path) -> list[str] | None:
    """The sequence names, if the scans are laid out as PATIENT/SEQUENCE and not as CLASS/SCAN."""
    by_folder: defaultdict[Path, set[str]] = defaultdict(set)
    spellings: dict[str, str] = {}
    for scan in scans:
        if path_of(scan) == root:
            return None
        name = channel_name(scan)
        by_folder[path_of(scan).parent].add(spellings.setdefault(name.casefold(), name))
    counts = Counter(name for names in by_folder.values() for name in names)
    names = sorted(counts)
    if len(names) > _MOST_CHANNELS:
        return None
    sequences = [name for name in names if _SEQUENCE_NAME.fullmatch(name)]
    if not all(isinstance(scan, DicomSeries) and scan.path not in scan.files for scan in scans):
        # Other files beside the sequences tend to be masks, which would give the answer away.
        return sequences if len(sequences) > 1 and len(by_folder) > 1 else None
    if len(sequences) > len(names) / 2 and len(names) > 1:
        return names
    recur = len(by_folder) > 1 and all(count > len(by_folder) / 2 for count in counts.values())
    numbered = len(names) > 1 and len({re.sub(r"\d+", "", name) for name in names}) == 1
    return names if recur and not numbered else None


def gather_channels(scans: Sequence[Scan], channels: Sequence[str]) -> list[Sequences]:
    by_folder: defaultdict[Path, dict[str, Scan]] = defaultdict(dict)
    for scan in scans:
        by_folder[path_of(scan).parent][channel_name(scan).casefold()] = scan
    return [
        Sequences(folder, tuple(named.get(name.casefold()) for name in channels))
        for folder, named in by_folder.items()
    ]
