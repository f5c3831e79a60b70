"""An installed Stepwell, as an outside project meets it."""

import re
import shlex
import shutil

import pytest

from harness import BUILD, LIBRARY, ROOT, require, run


def output_of(*command, **options):
    result = run(*command, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    """An installation that has since been moved."""
    folder = tmp_path_factory.mktemp("install")
    output_of("cmake", "--install", BUILD, "--prefix", folder / "first")
    return (folder / "first").rename(folder / "moved")


@pytest.fixture
def project(tmp_path):
    """The C example, as a user would copy it."""
    return shutil.copytree(ROOT / "examples" / "c", tmp_path / "project")


def test_cmake_finds_the_package(prefix, project):
    build = project / "build"
    output_of("cmake", "-S", project, "-B", build, f"-DCMAKE_PREFIX_PATH={prefix}")
    output_of("cmake", "--build", build)
    program = (build / "stepwell-example-mlp", "--steps", "3", "--trainers", "2")
    assert output_of(prefix / "bin" / "stepwell", "local", "--", *program).count("checksum") == 2


def test_pkg_config_finds_the_library_and_the_library_its_server(prefix, project):
    env = {"PKG_CONFIG_PATH": f"{prefix}/lib/pkgconfig", "LD_LIBRARY_PATH": f"{prefix}/lib"}
    flags = shlex.split(output_of("pkg-config", "--cflags", "--libs", "stepwell", env=env))
    output_of("cc", "-std=c11", *project.glob("*.c"), "-o", project / "mlp", *flags, "-lm")
    assert "checksum" in output_of(project / "mlp", "--steps", "3", env=env)


@pytest.mark.parametrize(("language", "standard"), [("c", "c99"), ("c++", "c++11")])
def test_the_header_stands_alone(prefix, language, standard):
    flags = ["-x", language, f"-std={standard}", "-Wall", "-Wextra", "-Wpedantic", "-Werror"]
    result = run("cc", *flags, "-fsyntax-only", prefix / "include" / "stepwell.h")
    assert (result.returncode, result.stderr) == (0, "")


def test_the_library_exports_what_its_headers_declare_and_nothing_else():
    symbols = output_of(require("nm"), "--dynamic", "--defined-only", LIBRARY)
    # Type A is a symbol version's own name.
    exported = set(re.findall(r"^\w+ [^A] ([^@\n]+)", symbols, re.MULTILINE))
    headers = (ROOT / "client/include/stepwell.h", ROOT / "client/binding.h")
    text = "".join(header.read_text() for header in headers)
    assert exported == set(re.findall(r"^\w.*\b(stepwell(?:py)?_\w+)\(", text, re.MULTILINE))
