from torch_fpx_backend import _cli


def run_fpx(capsys, *arguments):
    """Runs the command in this process, and returns its exit status, output and errors."""
    try:
        status = _cli.main([*map(str, arguments)])
    except SystemExit as stop:
        status = stop.code
    return status, *capsys.readouterr()
