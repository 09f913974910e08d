"""Call a function of this package with the arguments in a JSON file, and write its result to that file."""

import json
import os
import pkgutil
import sys
from pathlib import Path

function_path, io_path = sys.argv[1], Path(sys.argv[2])
result = pkgutil.resolve_name(f"{__package__}.{function_path}")(*json.loads(io_path.read_text()))
io_path.write_text(json.dumps(result))
# Skip the graceful shutdown, which takes seconds with 1,000 triggers.
os._exit(0)
