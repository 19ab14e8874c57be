import argparse
import pkgutil
import subprocess
import sys
from pathlib import Path

SUPPORT = {"__main__", "decoder", "layers", "timing"}


def main() -> int:
    names = [m.name for m in pkgutil.iter_modules([str(Path(__file__).parent)]) if m.name not in SUPPORT]
    parser = argparse.ArgumentParser("python -m benchmarks")
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"of {', '.join(names)} (default: all)")
    chosen = parser.parse_args().names or names
    if unknown := set(chosen) - set(names):
        parser.error(f"no benchmark is called {', '.join(sorted(unknown))}")
    return max(subprocess.call([sys.executable, "-m", f"benchmarks.{name}"]) != 0 for name in chosen)


if __name__ == "__main__":
    sys.exit(main())
