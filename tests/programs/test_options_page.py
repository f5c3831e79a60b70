"""docs/options.md is what the programs' --help say. To write it anew, run this file as a module."""

import re

from harness import CLI, ROOT, SERVER, run

PAGE = ROOT / "docs" / "options.md"
FLAG = re.compile(
    r"(?m)^  (--[\w-]+(?: \S+)?)(  \[\w+\])?(?:  \(default: (.*)\))?\n((?:      .*\n)+)"
)
PREFACE = """# Options

A flag marked * can also be given as a variable: `--max-jobs` as `STEPWELL_MAX_JOBS`. The flag wins.
"""


def read_help(*command):
    """Yield each command's name and its rows of the table."""
    result = run(*command, "--help", env={"STEPWELL_LISTEN": "127.0.0.1:0"})
    assert result.returncode == 0, result.stderr
    _, is_group, commands = result.stdout.partition("Commands:\n")
    for name in re.findall(r"(?m)^  (\w+)", commands):
        yield from read_help(*command, name)
    if not is_group:
        rows = [
            [f"`{flag}`{' *' if variable else ''}", default, " ".join(meaning.split())]
            for flag, variable, default, meaning in FLAG.findall(result.stdout)
        ]
        rows = [" | ".join(cell.replace("|", "\\|") for cell in row) for row in rows]
        yield " ".join([command[0].name, *command[1:]]), rows


def write_page():
    commands = dict([*read_help(SERVER), *read_help(CLI)])
    shared = [row for row in commands["stepwell status"] if row in commands["stepwell delete"]]
    sections = {"`stepwell-server`": commands.pop("stepwell-server")}
    sections["Every `stepwell` command but `local`"] = shared
    sections |= {
        f"`{name}`": [r for r in rows if r not in shared] for name, rows in commands.items()
    }
    return PREFACE + "".join(
        f"\n## {title}\n\n| Flag | Default | Meaning |\n|---|---|---|\n"
        + "".join(f"| {row} |\n" for row in rows)
        for title, rows in sections.items()
    )


def test_the_page_has_every_flag_as_help_gives_it():
    page = write_page()
    assert "`--max-jobs N` * | 256 |" in page
    assert PAGE.read_text() == page


if __name__ == "__main__":
    PAGE.write_text(write_page())
