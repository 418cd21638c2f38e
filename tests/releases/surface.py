"""surface.py COMMAND LIBRARY [LIST]: fails unless this build offers every name in a release's list.

Without one, it prints the list for a new release. A line is a subject, a colon, and its names.
"""

import dataclasses
import inspect
import json
import re
import subprocess
import sys
from pathlib import Path

import flatgrad


def output(*command):
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


def verbs(command):
    for verb in re.findall(r"^  (\w+)  ", output(command, "--help"), re.MULTILINE):
        names = []
        flags = re.findall(r"^  (-\S+) ?(\S*)", output(command, verb, "--help"), re.MULTILINE)
        for spellings, value in flags:
            names += spellings.split(",")
            names += [f"{spellings}={choice}" for choice in value.split("|") if "|" in value]
        yield f"verb {verb}", names


def ops(command):
    for op in json.loads(output(command, "ops", "--json")):
        names = [*op["synonyms"], *(["partner"] if op["partner"] else [])]
        for attr in op["attrs"]:
            default = json.dumps(attr.get("default"), separators=(",", ":"))
            names.append(attr["name"] + (f"={default}" if "default" in attr else ""))
        yield f"op {op['name']}", names


def c_symbols(library):
    symbols = output("nm", "--dynamic", "--defined-only", "--format=just-symbols", library)
    yield "c", re.findall(r"^flatgrad_\S+", symbols.replace("@@", "@"), re.MULTILINE)


def parameters(function):
    found = inspect.signature(function).parameters.values()
    return [
        each.name for each in found if each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY)
    ]


def python_names():
    yield "python", flatgrad.__all__
    for name in flatgrad.__all__:
        thing = getattr(flatgrad, name)
        if inspect.isfunction(thing):
            yield f"python {name}", parameters(thing)
        elif dataclasses.is_dataclass(thing):
            fields = [field.name for field in dataclasses.fields(thing)]
            yield f"python {name}", [field for field in fields if field[0] != "_"]
        elif inspect.isclass(thing):
            members = {key: value for key, value in vars(thing).items() if key[0] != "_"}
            yield f"python {name}", list(members)
            for key, member in members.items():
                if inspect.isfunction(member):
                    yield f"python {name}.{key}", [p for p in parameters(member) if p != "self"]


def options():
    """The refusal of an unknown option lists the known ones."""
    path = Path(__file__).resolve().parents[2] / "samples/line.json"
    model = flatgrad.load(path)
    calls = {
        "load": (flatgrad.load, path),
        "run": (model.run, {}),
        "grad": (model.grad, {}),
        "jvp": (model.jvp, {}, {}),
        "hvp": (model.hvp, {}, {}),
        "check": (model.check, {}),
        "train": (model.train, {}),
        "trainer": (flatgrad.Trainer, model),
        "predict": (model.predict, []),
        "with_gradients": (model.with_gradients,),
        "with_loss": (model.with_loss, "squared-error"),
        "save": (model.save, "never.fg"),
    }
    for name, (call, *arguments) in calls.items():
        try:
            call(*arguments, unknown=0)
        except ValueError as error:
            yield f"options {name}", re.findall(r"\w+", str(error).split("This call takes")[1])


def main(command, library, kept=None):
    surface = dict(
        [*verbs(command), *options(), *c_symbols(library), *python_names(), *ops(command)]
    )
    if kept is None:
        for subject, names in surface.items():
            print(f"{subject}:", *dict.fromkeys(names))
        return
    lost = []
    for line in Path(kept).read_text().splitlines():
        subject, names = line.split(":", 1)
        if subject not in surface:
            lost.append(subject)
        else:
            lost += [f"{subject}: {name}" for name in names.split() if name not in surface[subject]]
    assert not lost, "an earlier release promised these:\n" + "\n".join(lost)


if __name__ == "__main__":
    main(*sys.argv[1:])
