"""Arguments in, text out."""

import argparse
import sys
import tempfile
from pathlib import Path

from . import _launch, _native
from ._job import Job


def parser() -> argparse.ArgumentParser:
    root = argparse.ArgumentParser(prog="python -m gradzoo", description="Tells whether a model really trains.")
    commands = root.add_subparsers(required=True, metavar="COMMAND")

    text = "Run a PyTorch script, and check that each of its parameters trains"
    own = commands.add_parser("watch", help=text, description=text, allow_abbrev=False)
    own.set_defaults(run=watch)
    text = "exactly these train [default: what requires a gradient and gets one, or is in an optimizer]"
    own.add_argument("--expect", action="append", default=[], metavar="PATTERN", help=text)
    text = "a design that looks like a fault: averaged, conditional, ignored, inert, masked, staged or unreachable"
    own.add_argument("--exempt", action="append", default=[], type=exemption, metavar="KIND=PATTERN", help=text)
    own.add_argument("--stop", action="store_true", help="end the run at the first finding")
    own.add_argument("--steps", type=count, metavar="N", help="end the run after N steps of an optimizer")
    own.add_argument("--patience", type=count, metavar="N", help="the steps that a tensor may wait [default: 64]")
    own.add_argument("--junit", type=Path, metavar="FILE", help="also write the report as JUnit XML")
    add_forms(own)
    own.add_argument("command", nargs=argparse.REMAINDER, metavar="-- COMMAND", help="such as python train.py")

    text = "Tell from finished weights whether they trained"
    own = commands.add_parser("audit", help=text, description=text, allow_abbrev=False)
    own.set_defaults(run=audit)
    own.add_argument("file", type=Path, metavar="FILE", help="a file or a folder; with AFTER, the weights before")
    own.add_argument("after", type=Path, nargs="?", metavar="AFTER", help="the weights after, or an adapter for FILE")
    own.add_argument("--expect", action="append", default=[], metavar="PATTERN", help="what should have trained")
    add_forms(own)
    return root


def add_forms(command: argparse.ArgumentParser) -> None:
    command.add_argument("--json", type=Path, metavar="FILE", help="also write the report as JSON")
    command.add_argument("--html", type=Path, metavar="FILE", help="also write the report as one HTML page")
    command.add_argument("--verbose", "-v", action="store_true", help="list every tensor that fails")


def exemption(text: str) -> tuple[str, str]:
    kind, _, pattern = text.partition("=")
    if not pattern:
        raise argparse.ArgumentTypeError(f"expected KIND=PATTERN, found {text!r}")
    return kind, pattern


def count(text: str) -> int:
    if not (text.isdecimal() and 0 < int(text) < 1 << 32):
        raise argparse.ArgumentTypeError(f"expected a whole number above 0, found {text!r}")
    return int(text)


def watch(options: argparse.Namespace) -> int:
    command = options.command[options.command[:1] == ["--"] :]
    if not command:
        raise _native.Error("expected a command after `--`, such as `python train.py`, found none")
    _native.check_outputs([path for path in [options.json, options.junit, options.html] if path], command)
    with tempfile.TemporaryDirectory(prefix="gradzoo-") as folder:
        job = Job(folder, options.expect, options.exempt, options.patience, options.stop, options.steps)
        # This refuses a bad pattern before the command runs.
        job.options()
        status = _launch.run(command, job)
        report = _launch.collect(job)
    print(report.text(options.verbose), end="", flush=True)
    if status:
        print(f"gradzoo: the command exited with {status}", file=sys.stderr)
    forms = [(options.json, report.save_json), (options.junit, report.save_junit), (options.html, report.save_html)]
    for path, save in forms:
        if path:
            save(path)
    return status if report.passed() else 1


def audit(options: argparse.Namespace) -> int:
    if options.expect and not options.after:
        raise _native.Error("`--expect`: expected the weights before and after, found one path")
    outputs = [path for path in [options.json, options.html] if path]
    _native.check_outputs(outputs, [path for path in [options.file, options.after] if path])
    passed, text = _native.audit(
        options.file, options.after, options.expect, options.verbose, options.json, options.html
    )
    print(text, end="")
    return 0 if passed else 1


def main() -> int:
    options = parser().parse_args()
    try:
        return options.run(options)
    except _native.Error as error:
        print("error:", *map(_native.printable, str(error).split("\n")), file=sys.stderr)
        return 2


if __name__ == "__main__":
    sys.exit(main())
