"""Where the programs under test are. STOKER_BUILD selects another build tree."""

import os
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
BUILD = Path(os.environ.get("STOKER_BUILD", ROOT / "build")).resolve()
STOKER = BUILD / "bin/stoker"
LIBEXEC = BUILD / "libexec/stoker"
TEST_BIN = BUILD / "tests/bin"
PATH_WITH_THIS_PYTHON = f"{Path(sys.executable).parent}:{os.environ['PATH']}"

HAS_GPU = Path("/dev/nvidiactl").exists()
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
