import inspect
import io
import pkgutil
import re
import sys
from importlib import import_module

import pytest

import recipes
from lightning_dlrom.cli import help, main
from lightning_dlrom.cli.entry import COMMANDS
from lightning_dlrom.problems import Problem
from recipes.darcy import Darcy
from tests.helpers import command

MOST_LINES = 120
RECIPES = {
    module.name: kind
    for module in pkgutil.iter_modules(recipes.__path__)
    for kind in vars(import_module(f"recipes.{module.name}")).values()
    if inspect.isclass(kind) and issubclass(kind, Problem) and kind.__module__ == f"recipes.{module.name}"
}


@pytest.fixture
def printed(capsys):
    def run(arguments, problem=None, status=0):
        name = problem and problem.__module__.rpartition(".")[2]
        with pytest.raises(SystemExit) as stop:
            main(problem, problem and recipes.PRESETS / name, arguments.split())
        assert stop.value.code == status
        return "".join(capsys.readouterr())

    return run


def options_in(page):
    return set(re.findall(r"(?m)^  (?:-\w[^,\n]*, )?(--[\w.]+)", page))


@pytest.mark.parametrize("problem", [None, Darcy])
@pytest.mark.parametrize("subcommand", COMMANDS)
def test_each_page_is_short_and_explains_the_subcommand_s_own_options(subcommand, problem, printed):
    page = printed(f"{subcommand} --help", problem)
    assert len(page.splitlines()) <= MOST_LINES
    assert max(map(len, page.splitlines()[1:])) <= help.WIDTH
    assert "--help_all" in page
    assert not re.search("SUPPRESS|EMPTY_HELP|default: None", page)
    workflow = getattr(import_module(f"lightning_dlrom.workflows.{COMMANDS[subcommand][0]}"), subcommand)
    for name in set(inspect.signature(workflow).parameters) - {"model", "data", "run"}:
        assert re.search(rf"(?m)^  --{name} \S+\s+[A-Za-z`]", page), name


@pytest.mark.parametrize("name", RECIPES)
def test_each_recipe_s_page_is_short_and_has_its_options(name, printed):
    page = printed("fit --help", RECIPES[name])
    assert len(page.splitlines()) <= MOST_LINES
    assert f"--problem.{next(iter(inspect.signature(RECIPES[name]).parameters))}" in options_in(page)


def test_the_short_lists_name_real_options_and_one_flag_lists_the_rest(printed):
    every = {problem: options_in(printed("fit --help_all", problem)) for problem in (None, Darcy)}
    listed = {usage.split()[0] for section in help.SECTIONS for usage in section.options}
    assert listed <= every[None] | every[Darcy]
    assert {"--trainer.precision", "--model.lr", "--data.solve_timeout"} <= every[Darcy]

    files, recipe = (options_in(printed("fit -h", problem)) for problem in (None, Darcy))
    assert {"--data.inputs", "--data.outputs"} <= files - recipe
    assert {"--preset", "--data.n_snapshots", "--data.coarse"} <= recipe - files


def test_the_defaults_are_the_recipe_s(printed):
    assert re.search(r"--data.n_snapshots[^(]*\(default:\s+5000\)", printed("fit --help", Darcy))


@pytest.mark.parametrize("arguments", ["fit --model.latent_dims 3", "export"])
def test_a_mistake_is_not_buried_in_a_list_of_options(arguments, printed):
    assert len(printed(arguments, Darcy, status=2).splitlines()) <= 5


def test_help_can_be_redirected_under_cp1252(monkeypatch):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(written := io.BytesIO(), "cp1252"))
    with pytest.raises(SystemExit):
        main(Darcy, args=["fit", "--help_all"])
    assert "covariance of mu" in " ".join(written.getvalue().decode("cp1252").split())


def test_the_list_of_subcommands_does_not_wait_for_torch():
    done = command("-X importtime -m recipes.darcy --help")
    assert set(COMMANDS) <= set(done.stdout.split())
    assert not re.search(r"(?m)\| +torch$", done.stderr)
