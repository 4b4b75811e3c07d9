"""A launcher for scripts that use the openenv package: `without_gradio.py SCRIPT ARGUMENTS`.

The package imports Gradio, if available, for a web interface that no test uses. That is most of its import time.
"""

import runpy
import sys

sys.modules["gradio"] = None
del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")
