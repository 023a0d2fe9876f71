"""The `usct-edge` command. Each subcommand's module is imported only when it is run."""

import json
import signal
import sys
from contextlib import nullcontext, redirect_stdout, suppress
from importlib import import_module

import click

from usct_edge.runtime.core.errors import CheckError, UsctError, install_command

# name: (package, summary). The command is `command` in usct_edge.<package>.commands.<name>.
COMMANDS = {
    "demo": ("runtime", "Run the bundled models on bundled scans, and draw the results."),
    "run": ("runtime", "Turn waveforms into speed-of-sound maps, or denoise IQ: from files, or live."),
    "beamform": ("runtime", "Turn channel data into sub-aperture IQ, with no denoising."),
    "adapt": ("training", "Keep fitting a running denoiser to its probe."),
    "rollback": ("runtime", "Put a running denoiser back on its earlier weights."),
    "report": ("runtime", "Print a run's probe health on one page."),
    "simulate": ("training", "Make phantoms and scenes, with their waveforms or IQ."),
    "train": ("training", "Fit a model."),
    "eval": ("training", "Score a model: maps under probe faults, or denoised IQ."),
    "export": ("export", "Turn a checkpoint into ONNX, or ONNX into a TensorRT plan."),
    "calibrate": ("calibration", "Lower a model to FP16 or INT8, under an error budget."),
    "verify": ("export", "Compare any two of checkpoint, ONNX file and plan."),
    "bench": ("runtime", "Measure an engine's latency, throughput and memory."),
    "doctor": ("calibration", "Say what this machine can run, prove it, and say how to fix what it cannot."),
}
TRAINING_PACKAGES = "torch", "deepwave", "onnxscript", "pymust", "threadpoolctl"
STANDARD_OUTPUT = "usct_edge.stdout"  # the key of the real standard output in click's `Context.meta`
EXTRAS = dict.fromkeys(TRAINING_PACKAGES, "train") | dict.fromkeys(("av", "pyigtl"), "viewers")


class Commands(click.Group):
    """A command group that imports its subcommands lazily."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        """Return the subcommand names in the order of COMMANDS."""
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        """Import and return a subcommand, or return None if the name is unknown."""
        if cmd_name not in COMMANDS:
            return None
        return import_module(f"usct_edge.{COMMANDS[cmd_name][0]}.commands.{cmd_name}").command

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        """Write the command list of --help without importing any subcommand."""
        with formatter.section("Commands"):
            formatter.write_dl([(name, summary) for name, (_, summary) in COMMANDS.items()])

    def invoke(self, ctx: click.Context) -> object:
        """Run a subcommand, and turn each expected error into a message and an exit status."""
        as_json = "--json" in ctx.args
        ctx.meta[STANDARD_OUTPUT] = sys.stdout
        old_handler = signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that partial files are removed
        try:
            # Whatever a command or a library prints goes to standard error, so that standard output is only JSON.
            with redirect_stdout(sys.stderr) if as_json else nullcontext():
                return super().invoke(ctx)
        except click.UsageError as error:
            if as_json:
                click.echo(json.dumps({"error": error.format_message()}))
            raise
        except ModuleNotFoundError as error:
            if error.name not in EXTRAS:
                raise
            message = f"This command needs {error.name}. Run: {install_command(EXTRAS[error.name])}"
            status = 2
        except BrokenPipeError:
            raise  # click exits quietly on a broken pipe.
        except KeyboardInterrupt:
            message = "Stopped by a signal before the work was done."
            status = 2
        except OSError as error:
            message = f"{error}. Check the path, its permissions and the free space."
            status = 2
        except UsctError as error:
            message = str(error)
            status = 1 if isinstance(error, CheckError) else 2
        finally:
            signal.signal(signal.SIGTERM, old_handler)
        click.echo(f"Error: {message}", err=True)
        with suppress(OSError):  # Standard output may be what failed.
            click.echo(json.dumps({"error": message}) + "\n" if as_json else "", nl=False)
        sys.exit(status)


@click.group(cls=Commands, context_settings={"help_option_names": ["-h", "--help"], "show_default": True})
@click.version_option(package_name="usct-edge")
def main() -> None:
    """Speed-of-sound maps and denoised IQ for ultrasound scanners. Research software, not a medical device."""


if __name__ == "__main__":
    main()
