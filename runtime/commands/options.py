"""Options and output that several commands share."""

import json
import re
from collections.abc import Callable
from functools import reduce, wraps
from itertools import count
from pathlib import Path
from typing import Any, cast

import click

from usct_edge.runtime.cli import STANDARD_OUTPUT
from usct_edge.runtime.core.errors import UsctError
from usct_edge.runtime.models.a2a.limits import DYNAMIC_RANGE_DB, WIDEST_RANGE_DB
from usct_edge.runtime.service import DEFAULT_URL


class Number(click.FloatRange):
    """A float range that also rejects NaN, which click's own range accepts."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> float:
        """Return the value as a float, or fail if it is out of range or NaN."""
        number = super().convert(value, param, ctx)
        return number if number == number else self.fail("nan is not a number.", param, ctx)


def _parse_speed_range(context: click.Context, option: click.Parameter, text: str | None) -> tuple[float, float] | None:
    if text is None:
        return None
    if not (found := re.fullmatch(r"\s*(\d+\.?\d*)\s*[,:-]\s*(\d+\.?\d*)\s*", text)):
        raise click.BadParameter("give two speeds in m/s, such as 1480,1620")
    return float(found[1]), float(found[2])


Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]

PATH = click.Path(path_type=Path)
FILE = click.Path(path_type=Path, dir_okay=False)
FOLDER = click.Path(path_type=Path, file_okay=False)

ENGINE_HELP = "A .plan or .onnx file, or a bundled model: mux or a2a."
engine = click.option("--engine", required=True, help=ENGINE_HELP)
device = click.option("--device", type=click.Choice(["auto", "cpu", "cuda"]), default="auto", help="Where to compute.")
binding = click.option(
    "--cuda-binding",
    "binding",
    type=click.Choice(["auto", "cuda-bindings", "pycuda"]),
    default="auto",
    help="The CUDA binding that runs a TensorRT plan.",
)
key = click.option("--key", help="The array to read, if a file holds several suitable ones.")
axes = click.option(
    "--axes", help="The order of an array's axes, such as z,x,aperture,frame or sample,element,transmit,frame."
)
dynamic_range = click.option(
    "--dynamic-range",
    type=Number(1, WIDEST_RANGE_DB),
    help=f"The B-mode dynamic range, in dB.  [default: {DYNAMIC_RANGE_DB:g}]",
)
pixel_mm = click.option("--pixel-mm", metavar="DZ,DX", help="The spacing of rows and columns, for IQ that has no grid.")
regions = click.option("--regions", type=FILE, help="A file of masks to measure, each named roi_NAME.")
disc = click.option(
    "--disc", multiple=True, metavar="NAME=X,Z,RADIUS", help="A disc to measure, in mm. Repeat it for more."
)
colour_range = click.option(
    "--colour-range",
    metavar="LOW,HIGH",
    callback=_parse_speed_range,
    help="The colour range of a map's pictures, in m/s.  [default: 1380,1700]",
)
overwrite = click.option("--overwrite", is_flag=True, help="Replace earlier output.")
as_json = click.option("--json", "as_json", is_flag=True, help="Report as JSON.")
seed = click.option("--seed", type=click.IntRange(0, 2**32), default=0, help="The random seed.")
url = click.option("--url", default=DEFAULT_URL, help="The address that `run` printed.")
token = click.option("--token-file", type=FILE, help="A file with the service's token.  [default: $USCT_EDGE_TOKEN]")
certificate = click.option("--certificate", type=FILE, help="For HTTPS: the PEM certificate of the service or its CA.")


def group(name: str, kind: type[Any], *declared: Decorator) -> Decorator:
    """Return a decorator that adds the `declared` options, and passes their values as one named tuple called `name`."""

    def decorate(command: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(command)
        def grouped(**given: Any) -> Any:
            values = kind(*map(given.pop, kind._fields))
            return command(**given, **{name: values})

        return reduce(lambda inner, option: option(inner), reversed(declared), cast(Callable[..., Any], grouped))

    return decorate


def ending_in(suffix: str) -> Callable[[click.Context, click.Parameter, Path | None], Path | None]:
    """Return an option callback that raises UsctError unless the output file has this extension."""

    def check(context: click.Context, option: click.Parameter, output: Path | None) -> Path | None:
        if output and output.suffix.lower() != suffix:
            raise UsctError(
                f"{output} does not end in {suffix}, by which such files are recognised. Rename the {option.opts[0]}."
            )
        return output

    return check


def report(as_json: bool, facts: dict[str, Any], text: str, indent: int | None = 2) -> None:
    """Print a command's result. With --json, nothing else reaches standard output."""
    if as_json:
        click.echo(json.dumps(facts, indent=indent, default=str), click.get_current_context().meta[STANDARD_OUTPUT])
    else:
        click.echo(text)


def unused(name: str, suffix: str = "") -> Path:
    """Return the first of the paths name, name-2, name-3 and so on, each with `suffix`, that does not exist."""
    return next(path for n in count(1) if not (path := Path((name if n == 1 else f"{name}-{n}") + suffix)).exists())
