import subprocess
import sys


def run(*arguments, without):
    script = (
        f"import sys; sys.modules[{without!r}] = None; from onemesh.cli.main import main; sys.exit(main())"
    )
    return subprocess.run([sys.executable, "-c", script, *arguments], capture_output=True, text=True)


def test_a_missing_extra_is_one_line_with_its_remedy():
    done = run("partition", "any.graph", "--parts", "2", without="scipy")
    assert done.returncode == 2 and done.stderr.count("\n") == 1 and "'.[sparse]'" in done.stderr


def test_help_needs_no_torch():
    done = run("--help", without="torch")
    assert done.returncode == 0 and "demo" in done.stdout


def test_with_no_command_it_lists_them():
    done = run(without="torch")
    assert done.returncode == 2 and "demo" in done.stderr
