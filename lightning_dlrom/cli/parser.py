"""The LightningCLI of one subcommand. Its options are the signatures of the objects that it needs."""

import argparse
import inspect
import json
from importlib import import_module
from itertools import pairwise
from pathlib import Path
from typing import Any, get_type_hints

import yaml
from pytorch_lightning.cli import LightningArgumentParser, LightningCLI

import lightning_dlrom
from lightning_dlrom.callbacks.tracking import Mode, flattened
from lightning_dlrom.cli.entry import COMMANDS
from lightning_dlrom.cli.help import FULL_HELP, HELP, short_help
from lightning_dlrom.cli.imports import imports_limited
from lightning_dlrom.data.arrays import ArrayDataModule
from lightning_dlrom.data.generated import ProblemDataModule
from lightning_dlrom.errors import InputError
from lightning_dlrom.models.checkpoints import CHECKPOINT
from lightning_dlrom.storage import Protection, map_leaves, reading
from lightning_dlrom.surrogate.files import load_tensors
from lightning_dlrom.workflows.run import TRAINER_DEFAULTS, Run

MODELS = ("DLROM", "InvertibleOperator")
# The arguments of a workflow that are built from options, and are not options themselves.
BUILT = ("model", "data", "run")
CONFIG_SUFFIXES = (".yaml", ".yml", ".json")
# The options that name where things go. Any other may name a file that is read.
DESTINATIONS = ("out", "run_dir", "trainer", "data.cache_dir")


class CommandLine(LightningCLI):
    """Parses the options of one workflow, and calls it.

    Later sources win: the recipe's defaults, a checkpoint's options, presets, then the command line.
    """

    def __init__(
        self,
        command: str,
        problem: type[Any] | None,
        presets: Path | None,
        program: str,
        before: list[str],
        args: list[str],
    ) -> None:
        module, summary = COMMANDS[command]
        self.workflow = getattr(import_module(f"lightning_dlrom.workflows.{module}"), command)
        self.needs = inspect.signature(self.workflow).parameters
        self.command, self.problem_class, self.presets = command, problem, presets
        self.own = {name: each for name, each in self.needs.items() if name not in BUILT}
        required = "".join(f" --{name} VALUE" for name, each in self.own.items() if each.default is each.empty)
        description = f"{summary[0].upper()}{summary[1:]}."
        if problem is None and get_type_hints(self.workflow).get("data") is ProblemDataModule:
            advice = f"`{command}` needs a solver. Run it through a recipe, as in `python -m recipes.darcy {command}`."
            if not {*HELP, *FULL_HELP} & set(args):
                raise InputError(advice)
            description += f" {advice}"
        self.checkpoint: Path | None = None
        self.saved: dict[str, Any] = {}
        self.typed = _values([*before, *args])
        self.layers, model_class, args = self._layers(command, before, args)
        self.arguments = [*(x for layer in self.layers for x in ("--config", json.dumps(layer))), *args]
        with imports_limited(self.checkpoint, self.saved, self._given() if self.saved else None):
            super().__init__(
                getattr(lightning_dlrom, model_class),
                ArrayDataModule if problem is None else ProblemDataModule,
                save_config_callback=None,
                trainer_defaults=TRAINER_DEFAULTS,
                seed_everything_default=0,
                parser_kwargs={
                    "prog": f"{program} {command}",
                    "usage": f"%(prog)s{required} [options]",  # The parser's own would bury each error in 80 lines.
                    "description": description,
                },
                run=False,
                auto_configure_optimizers=False,
                load_from_checkpoint_support=False,
            )

    def _layers(self, command: str, before: list[str], args: list[str]) -> tuple[list[dict[str, Any]], str, list[str]]:
        """The configs that lie under the command line, the model's class, and the remaining arguments."""
        early = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
        early.add_argument("--preset", action="append", default=[])
        presets, args = early.parse_known_args(args)
        early.add_argument("--ckpt_path", type=Path)
        early.add_argument("--model_class")
        early.add_argument("-c", "--config", action="append", default=[])
        known = early.parse_known_args(args)[0]
        outer, unknown = early.parse_known_args(before)
        if unknown or outer.preset or outer.ckpt_path:
            raise InputError(f"Put {' '.join(before)} after the subcommand `{command}`.")

        layers = [self._preset("default")] if "default" in self._preset_names() else []
        if known.ckpt_path is not None:
            saved = load_tensors(known.ckpt_path, CHECKPOINT, "Give the checkpoints/last.ckpt of a fit.").get(
                "options", {}
            )
            if saved and ("problem" in saved) != (self.problem_class is not None):
                raise InputError(f"{known.ckpt_path} is from another program. Use the recipe or command of its fit.")
            self.checkpoint = known.ckpt_path
            self.saved = {key: saved[key] for key in ("problem", "data", "model", "model_class") if key in saved}
            layers.append(self.saved)
        layers += [self._preset(name) for name in presets.preset]
        layers += [_config(path).get(command, {}) for path in outer.config]
        chosen = [layer.get("model_class") for layer in (*layers, *map(_config, known.config))]
        model_class = next(filter(None, [known.model_class, *reversed(chosen), MODELS[0]]))
        if model_class not in MODELS:
            raise InputError(f"--model_class must be one of {', '.join(MODELS)}, not {model_class}.")
        # One class's options mean nothing to another.
        owner = MODELS[0]
        for layer in layers:
            owner = layer.get("model_class", owner)
            if owner != model_class:
                layer.pop("model", None)
        return layers, model_class, args

    def _given(self) -> list[Any]:
        """All that the user and the recipe say: the command line, its configs, any preset, the problem's defaults."""
        configs = [_config(value) for value in self.typed if value.endswith(CONFIG_SUFFIXES) and Path(value).is_file()]
        presets = [self._preset(name) for name in self._preset_names()]
        parameters = inspect.signature(self.problem_class).parameters if self.problem_class else {}
        return [self.typed, configs, presets, [parameter.default for parameter in parameters.values()]]

    def _preset_names(self) -> list[str]:
        return sorted(path.stem for path in self.presets.glob("*.yaml")) if self.presets else []

    def _preset(self, name: str) -> dict[str, Any]:
        if self.presets is None or name not in self._preset_names():
            others = [name for name in self._preset_names() if name != "default"]
            raise InputError(f"There is no preset {name!r}. The presets are: {', '.join(others) or 'none'}.")
        return _config(str(self.presets / f"{name}.yaml"))

    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        others = ", ".join(name for name in self._preset_names() if name != "default") or "none here"
        parser.add_argument("--preset", type=str | None, help=f"Ready-made options, repeatable: {others}.")
        parser.add_argument("--run_dir", type=Path | None, help="The run folder; by default a new one under runs/.")
        parser.add_argument(
            "--overwrite", action="store_true", help="Replace files that are in the way, but none that is being read."
        )
        parser.add_argument(
            "--wandb", type=Mode, default="auto", help="auto is offline, unless WANDB_MODE or a sweep agent asks."
        )
        parser.add_argument("--model_class", choices=MODELS, default=MODELS[0], help="What --model.* configures.")
        if self.model_class is lightning_dlrom.DLROM:
            # Named, so that `--model.architecture.width` needs no class and `--print_config` shows it.
            parser.set_defaults({"model.architecture": {"class_path": "lightning_dlrom.models.compressed.Compressed"}})
        if self.problem_class is not None:
            parser.add_class_arguments(self.problem_class, "problem", fail_untyped=False)
            parser.link_arguments("problem", "data.problem", apply_on="instantiate")
        parser.add_function_arguments(self.workflow, skip=set(BUILT), as_group=False)

    def parse_arguments(self, parser: LightningArgumentParser, args: Any) -> None:
        if set(FULL_HELP) & set(self.arguments):
            parser.print_help()
            parser.exit()
        if set(HELP) & set(self.arguments):
            given = {key: value for layer in self.layers for key, value in flattened(layer).items()}
            has_presets = bool(set(self._preset_names()) - {"default"})
            print(short_help(parser, self.command, list(self.own), given, has_presets))
            parser.exit()
        self.config = parser.parse_args(self.arguments)
        if self.config["preset"] is not None:
            raise InputError("A config file cannot name a preset. Pass --preset on the command line.")

    def instantiate_classes(self) -> None:
        options = yaml.safe_load(self.parser.dump(self.config, skip_none=False))
        del options["preset"], options["run_dir"], options["overwrite"]
        try:
            self.config_init = self.parser.instantiate_classes(self.config)
            if isinstance(changes := self.config.get("data.coarse"), dict):
                # Only the parser knows the problem's other arguments, and their types.
                cheaper = self.parser.parse_object({"problem": changes}, cfg_base=self.config.clone())
                self.config_init["data"].coarse = self.parser.instantiate_classes(cheaper)["problem"]
        except ValueError as error:
            raise InputError(str(error)) from error
        name = "dlrom" if self.problem_class is None else self.problem_class.__name__.lower()
        self.run = Run(
            self.config["run_dir"],
            dict(self.config_init["trainer"].items(branches=False)),
            self.config["wandb"],
            options,
            name,
            Protection(self._reads(options), self.config["overwrite"]),
        )

    def _reads(self, options: dict[str, Any]) -> tuple[str, ...]:
        """Every text that may name a file to read, whether it was typed or came from a config or checkpoint."""
        texts = [value for value in self.typed if value.endswith(CONFIG_SUFFIXES)]
        for key, value in flattened(options).items():
            if key not in DESTINATIONS and key.partition(".")[0] not in DESTINATIONS:
                map_leaves(value, str, texts.append)
        return tuple(texts)

    def execute(self) -> None:
        """Call the workflow."""
        self.workflow(**{name: self.run if name == "run" else self.config_init[name] for name in self.needs})


def _values(args: list[str]) -> list[str]:
    """The values on a command line, but for those that say where results go.

    >>> _values(["--inputs", "mu.npy", "--out", "u.npy", "--config=my.yaml"])
    ['mu.npy', 'my.yaml']
    """
    words = [word for arg in args for word in (arg.split("=", 1) if arg.startswith("-") else [arg])]
    return [
        word
        for option, word in pairwise(["", *words])
        if not word.startswith("-") and option.removeprefix("--") not in DESTINATIONS
    ]


def _config(source: str) -> dict[str, Any]:
    """The content of a config that is given as a file or inline."""
    if source.lstrip().startswith("{") or "\n" in source:
        return yaml.safe_load(source) or {}
    with reading(Path(source), "It must be YAML or JSON."):
        return dict(yaml.safe_load(Path(source).read_text(encoding="utf-8-sig")) or {})
