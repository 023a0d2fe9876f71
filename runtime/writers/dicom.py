"""DICOM writers.

B-mode is an ultrasound image or cine. Any other image is a secondary capture, which allows 16 bits.
"""

import io
import tempfile
import uuid
from collections.abc import Iterator
from datetime import datetime
from functools import lru_cache
from importlib.metadata import version
from itertools import chain
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray
from pydicom import Dataset, FileMetaDataset, dcmread, uid
from pydicom.tag import Tag
from pydicom.valuerep import format_number_as_ds as decimal

from usct_edge.runtime.core.image import Plane, Scale
from usct_edge.runtime.engines.examination import Examination, Identity
from usct_edge.runtime.engines.outcome import Served
from usct_edge.runtime.writers.clip import Clip, Record

SOFTWARE = f"usct-edge {version('usct-edge')}"
# The standard requires these elements, and allows them to be empty if they are not known.
UNKNOWN = (
    *("PatientBirthDate", "PatientSex", "PatientOrientation", "Laterality"),
    *("AccessionNumber", "ReferringPhysicianName", "SeriesNumber", "Manufacturer"),
)
CENTIMETRES = 3  # the DICOM code for cm in an ultrasound region


def write(stream: IO[bytes], served: Served) -> None:
    """Write the result's image as a single-frame DICOM file."""
    plane = served.image.plane()
    dataset = _metadata(served, plane)
    dataset.PixelData = _quantised(plane, served.image.scale).tobytes()
    _save(dataset, stream)


class Cine(Clip):
    """A multi-frame ultrasound DICOM file. Every frame must have a time."""

    max_frames = 5000  # The frame times must fit in one DICOM element of 64 KB.

    def __init__(self) -> None:
        self._has_metadata = False

    def record(self, served: Served) -> Record:
        image = served.image
        plane = image.plane()
        pixels = _quantised(plane, image.scale)
        record: Record = {"pixels": pixels, "time_s": served.frame.time_s, "weights": served.weights}
        if not self._has_metadata:
            _save(_metadata(served, plane), metadata := io.BytesIO())
            record["metadata"] = metadata.getvalue()
            self._has_metadata = True
        return record

    @staticmethod
    def assemble(stream: IO[bytes], records: Iterator[Record]) -> None:
        first = next(records)
        dataset = dcmread(io.BytesIO(first["metadata"]))
        times_s, weights = [], dict[str, None]()
        # The pixels are buffered beside the result, because a cart's temporary folder may be in RAM.
        with tempfile.TemporaryFile(dir=Path(stream.name).parent) as pixels:
            for record in chain([first], records):
                pixels.write(record["pixels"].tobytes())
                times_s.append(record["time_s"])
                weights[record["weights"]] = None
            pixels.write(bytes(pixels.tell() % 2))
            pixels.seek(0)
            dataset.SOPClassUID = uid.UltrasoundMultiFrameImageStorage
            dataset.DerivationDescription = _derivation(*weights)
            dataset.update(_frame_times(times_s))
            dataset.add_new("PixelData", "OB", pixels)
            _save(dataset, stream)


def _frame_times(times_s: list[float]) -> Dataset:
    dataset = Dataset()
    dataset.NumberOfFrames = len(times_s)
    steps_ms = (1e3 * np.diff(times_s)).round(3)
    if len(steps_ms) and np.ptp(steps_ms) < 0.002:
        dataset.FrameIncrementPointer = Tag("FrameTime")
        dataset.FrameTime = str(steps_ms[0])
    else:
        dataset.FrameIncrementPointer = Tag("FrameTimeVector")
        dataset.FrameTimeVector = ["0", *map(str, steps_ms)]
    if steps_ms.any():
        dataset.RecommendedDisplayFrameRate = max(1, round(1e3 / steps_ms.mean()))
    return dataset


def _quantisation(scale: Scale) -> tuple[type[np.unsignedinteger[Any]], float, float]:
    """Return the stored dtype, and the slope and intercept that convert stored values to the scale's unit."""
    if scale.is_bmode:
        return np.uint8, (scale.high - scale.low) / 255, scale.low
    return np.uint16, scale.step, min(0.0, scale.reach[0])


def _quantised(plane: Plane, scale: Scale) -> NDArray[Any]:
    dtype, slope, intercept = _quantisation(scale)
    return ((plane.values - intercept) / slope).round().clip(0, np.iinfo(dtype).max).astype(dtype)


def _metadata(served: Served, plane: Plane) -> Dataset:
    scale = served.image.scale
    now = datetime.now()
    dtype, slope, intercept = _quantisation(scale)
    bits = np.iinfo(dtype).bits
    max_value = np.iinfo(dtype).max
    dataset = _dataset(
        **dict.fromkeys(UNKNOWN),
        SpecificCharacterSet="ISO_IR 192",
        SeriesInstanceUID=f"2.25.{uuid.uuid5(served.ticket.run, repr((served.series, scale.name))).int}",
        SOPInstanceUID=uid.generate_uid(None),
        InstanceCreationDate=f"{now:%Y%m%d}",
        InstanceCreationTime=f"{now:%H%M%S}",
        InstanceNumber=served.ticket.number + 1,
        Modality="US",
        ImageType=["DERIVED", "SECONDARY"],
        SeriesDescription=f"{scale.name} (research use only)",
        DerivationDescription=_derivation(served.weights),
        ImageComments=served.frame.probe and f"Probe: {served.frame.probe}",
        SoftwareVersions=SOFTWARE,
        BurnedInAnnotation="NO",
        LossyImageCompression="00",
        Rows=plane.values.shape[0],
        Columns=plane.values.shape[1],
        SamplesPerPixel=1,
        PhotometricInterpretation="MONOCHROME2",
        BitsAllocated=bits,
        BitsStored=bits,
        HighBit=bits - 1,
        PixelRepresentation=0,
    )
    dataset.update(_study_elements(served.frame.examination or _unlabelled_examination(served.ticket.run)))
    unit = _dataset(CodeValue=scale.unit, CodingSchemeDesignator="UCUM", CodeMeaning=scale.unit)
    mapping = _dataset(LUTLabel="VALUE", LUTExplanation=scale.name, MeasurementUnitsCodeSequence=[unit])
    mapping.RealWorldValueSlope, mapping.RealWorldValueIntercept = slope, intercept
    mapping.add_new("RealWorldValueFirstValueMapped", "US", 0)
    mapping.add_new("RealWorldValueLastValueMapped", "US", max_value)
    dataset.RealWorldValueMappingSequence = [mapping]
    if plane.spacing_mm:
        dataset.PixelSpacing = [decimal(float(step)) for step in plane.spacing_mm]
        if not scale.is_bmode:  # Older readers look here for a secondary capture's spacing.
            dataset.NominalScannedPixelSpacing = dataset.PixelSpacing
    dataset.update(_ultrasound_elements(plane) if scale.is_bmode else _capture_elements(scale))
    return dataset


@lru_cache
def _unlabelled_examination(run: uuid.UUID) -> Examination:
    """Return the examination of a run whose frames a program submits with no labels."""
    return Examination.start(Identity())


def _study_elements(examination: Examination) -> Dataset:
    return _dataset(
        PatientID=examination.identity.patient_id,
        PatientName=examination.identity.patient_name,
        StudyID=examination.identity.study_id,
        StudyInstanceUID=examination.study_uid,
        StudyDate=f"{examination.started:%Y%m%d}",
        StudyTime=f"{examination.started:%H%M%S}",
    )


def _ultrasound_elements(plane: Plane) -> Dataset:
    dataset = _dataset(SOPClassUID=uid.UltrasoundImageStorage)
    if plane.spacing_mm:  # Some viewers read only the region, and others only PixelSpacing.
        # PS3.3 C.8.5.5.1.16: the reference pixel is an offset from the region's corner, and may lie outside the image.
        # It is the one nearest to x = z = 0, so a viewer that ignores its physical value errs by half a pixel at most.
        reference = np.round(-np.divide(plane.origin_mm, plane.spacing_mm))
        reference_mm = plane.origin_mm + reference * plane.spacing_mm
        region = _dataset(
            RegionSpatialFormat=1,  # 2-D
            RegionDataType=1,  # tissue
            RegionFlags=0,
            RegionLocationMinX0=0,
            RegionLocationMinY0=0,
            RegionLocationMaxX1=plane.values.shape[1] - 1,
            RegionLocationMaxY1=plane.values.shape[0] - 1,
            PhysicalUnitsXDirection=CENTIMETRES,
            PhysicalUnitsYDirection=CENTIMETRES,
            PhysicalDeltaX=plane.spacing_mm[1] / 10,
            PhysicalDeltaY=plane.spacing_mm[0] / 10,
            ReferencePixelX0=int(reference[1]),
            ReferencePixelY0=int(reference[0]),
            ReferencePixelPhysicalValueX=float(reference_mm[1]) / 10,
            ReferencePixelPhysicalValueY=float(reference_mm[0]) / 10,
        )
        dataset.SequenceOfUltrasoundRegions = [region]
    return dataset


def _capture_elements(scale: Scale) -> Dataset:
    """Return a secondary capture's elements. Most viewers apply this rescaling, and few the real-world mapping."""
    _, slope, intercept = _quantisation(scale)
    return _dataset(
        SOPClassUID=uid.SecondaryCaptureImageStorage,
        ConversionType="WSD",
        RescaleSlope=slope,
        RescaleIntercept=intercept,
        RescaleType=scale.unit,
        WindowCenter=(scale.low + scale.high) / 2,
        WindowWidth=scale.high - scale.low,
    )


def _derivation(*weights: str) -> str:
    return f"Made by a neural network, with the weights {', '.join(name[:12] for name in weights)}"[:1024]


def _dataset(**elements: Any) -> Dataset:
    dataset = Dataset()
    for keyword, value in elements.items():
        setattr(dataset, keyword, value)
    return dataset


def _save(dataset: Dataset, stream: Any) -> None:
    dataset.file_meta = FileMetaDataset(_dataset(TransferSyntaxUID=uid.ExplicitVRLittleEndian))
    dataset.save_as(stream, enforce_file_format=True)
