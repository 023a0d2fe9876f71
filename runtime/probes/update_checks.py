"""The checks that an update must pass. They run on a new engine, which then serves the update."""

import msgspec
import numpy as np

from usct_edge.runtime.core.errors import SelfTestError, UsctError
from usct_edge.runtime.core.outputs import Role
from usct_edge.runtime.engines.engine import Engine
from usct_edge.runtime.probes.update import Update, UpdateError


def engine_with(update: Update, engine: Engine) -> Engine:
    """Return a new engine like this one, with the update's weights. Raises UpdateError if they do not fit it."""
    current = engine.manifest
    layouts = [{name: (t.shape, len(t.data)) for name, t in each.adaptable.items()} for each in (update, current)]
    if update.base_sha256 != current.base_sha256 or layouts[0] != layouts[1]:
        raise UpdateError(
            "The update was fitted with another network than this engine's. Give adapt the --checkpoint that the "
            "engine was exported from."
        )
    if not all(np.isfinite(tensor.values).all() for tensor in update.adaptable.values()):
        raise UpdateError("The update holds NaN or infinite weights. Fit it again.")
    inputs = tuple(name for name, output in current.outputs.items() if output.role is Role.INPUT)
    answer = {name: values for name, values in current.self_test.items() if name.startswith(inputs)} | update.answer
    sizes = [{name: len(values) for name, values in each.items()} for each in (answer, current.self_test)]
    if sizes[0] != sizes[1]:
        raise UpdateError(
            "The update lacks the trainer's whole answer to the test frame. Make it with usct-edge adapt."
        )
    manifest = msgspec.structs.replace(current, adaptable=update.adaptable, self_test=answer)
    try:
        return engine.with_backend(engine.backend.updated(manifest))
    except SelfTestError as error:
        raise UpdateError(f"This engine does not reproduce the trainer's test answer: {error.finding}.") from error
    except UsctError as error:  # such as a GPU with no room for it
        raise UpdateError(f"The update could not be loaded. {error}") from error
