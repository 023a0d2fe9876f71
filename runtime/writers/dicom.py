"""DICOM. B-mode is an ultrasound image or cine. Anything else is a secondary capture, which has room for 16 bits."""

import tempfile
import uuid
from datetime import datetime
from importlib.metadata import version
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray
from pydicom import Dataset, FileMetaDataset, uid
from pydicom.tag import Tag
from pydicom.valuerep import format_number_as_ds as decimal

from usct_edge.runtime.core.image import Plane, Scale
from usct_edge.runtime.engines.outcome import Served

SOFTWARE = f"usct-edge {version('usct-edge')}"
# The standard wants these present, and lets them be empty where they are not known.
UNKNOWN = (
    *("PatientName", "PatientID", "PatientBirthDate", "PatientSex", "PatientOrientation", "Laterality"),
    *("StudyDate", "StudyTime", "StudyID", "AccessionNumber", "ReferringPhysicianName", "SeriesNumber", "Manufacturer"),
)
CENTIMETRES = 3  # a region's code for its unit
MOST_CINE_FRAMES, MOST_CINE_BYTES = 5000, 1 << 30  # Their times must fit one element of 64 KB.


def write(stream: IO[bytes], served: Served) -> None:
    plane = served.image.plane()
    dataset = _described(served, plane)
    dataset.PixelData = _stored(plane, served.image.scale).tobytes()
    _save(dataset, stream)


class Cine:
    def __init__(self, stream: IO[bytes], first: Served) -> None:
        self.stream, self.times_s = stream, list[Any]()
        self.dataset, self.weights = _described(first, first.image.plane()), dict[str, None]()
        # Beside the result, as a cart's temporary folder may be its memory.
        self.pixels = tempfile.TemporaryFile(dir=Path(stream.name).parent)  # noqa: SIM115

    def add(self, served: Served) -> bool:
        self.pixels.write(_stored(served.image.plane(), served.image.scale).tobytes())
        self.times_s.append(served.frame.time_s)
        self.weights[served.weights] = None
        self.dataset.DerivationDescription = _derivation(*self.weights)
        return len(self.times_s) < MOST_CINE_FRAMES and self.pixels.tell() < MOST_CINE_BYTES

    def finish(self) -> None:
        dataset, steps_ms = self.dataset, (1e3 * np.diff(self.times_s)).round(3)
        dataset.SOPClassUID, dataset.NumberOfFrames = uid.UltrasoundMultiFrameImageStorage, len(self.times_s)
        if len(steps_ms) and np.ptp(steps_ms) < 0.002:
            dataset.FrameIncrementPointer, dataset.FrameTime = Tag("FrameTime"), str(steps_ms[0])
        else:
            dataset.FrameIncrementPointer, dataset.FrameTimeVector = Tag("FrameTimeVector"), ["0", *map(str, steps_ms)]
        if steps_ms.any():
            dataset.RecommendedDisplayFrameRate = max(1, round(1e3 / steps_ms.mean()))
        with self.pixels:
            self.pixels.write(bytes(self.pixels.tell() % 2))
            self.pixels.seek(0)
            dataset.add_new("PixelData", "OB", self.pixels)
            _save(dataset, self.stream)


def _coding(scale: Scale) -> tuple[type[np.unsignedinteger[Any]], float, float]:
    """The stored type, and the slope and intercept that give the scale's unit."""
    if scale.is_bmode:
        return np.uint8, (scale.high - scale.low) / 255, scale.low
    return np.uint16, scale.step, min(0.0, scale.reach[0])


def _stored(plane: Plane, scale: Scale) -> NDArray[Any]:
    kind, slope, intercept = _coding(scale)
    return ((plane.values - intercept) / slope).round().clip(0, np.iinfo(kind).max).astype(kind)


def _described(served: Served, plane: Plane) -> Dataset:
    scale, now = served.image.scale, datetime.now()
    kind, slope, intercept = _coding(scale)
    bits, top = np.iinfo(kind).bits, np.iinfo(kind).max
    dataset = _item(
        **dict.fromkeys(UNKNOWN),
        SpecificCharacterSet="ISO_IR 192",
        StudyInstanceUID=f"2.25.{served.ticket.run.int}",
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
    unit = _item(CodeValue=scale.unit, CodingSchemeDesignator="UCUM", CodeMeaning=scale.unit)
    mapping = _item(LUTLabel="VALUE", LUTExplanation=scale.name, MeasurementUnitsCodeSequence=[unit])
    mapping.RealWorldValueSlope, mapping.RealWorldValueIntercept = slope, intercept
    mapping.add_new("RealWorldValueFirstValueMapped", "US", 0)
    mapping.add_new("RealWorldValueLastValueMapped", "US", top)
    dataset.RealWorldValueMappingSequence = [mapping]
    if plane.spacing_mm:
        dataset.PixelSpacing = [decimal(float(step)) for step in plane.spacing_mm]
        if not scale.is_bmode:  # where older readers look for a capture's spacing
            dataset.NominalScannedPixelSpacing = dataset.PixelSpacing
    dataset.update(_ultrasound(plane) if scale.is_bmode else _capture(scale))
    return dataset


def _ultrasound(plane: Plane) -> Dataset:
    dataset = _item(SOPClassUID=uid.UltrasoundImageStorage)
    if plane.spacing_mm:  # Some viewers read only the region, and others only PixelSpacing.
        region = _item(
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
        )
        dataset.SequenceOfUltrasoundRegions = [region]
    return dataset


def _capture(scale: Scale) -> Dataset:
    """Most viewers apply the rescaling, and few the real-world mapping."""
    _, slope, intercept = _coding(scale)
    return _item(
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


def _item(**elements: Any) -> Dataset:
    dataset = Dataset()
    for keyword, value in elements.items():
        setattr(dataset, keyword, value)
    return dataset


def _save(dataset: Dataset, stream: Any) -> None:
    dataset.file_meta = FileMetaDataset(_item(TransferSyntaxUID=uid.ExplicitVRLittleEndian))
    dataset.save_as(stream, enforce_file_format=True)
