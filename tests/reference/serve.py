"""Runs the functions of this folder on request, so that PyTorch is imported once. One JSON line each way."""

import importlib
import json
import os
import sys
import traceback

replies = os.fdopen(os.dup(1), "w")
os.dup2(2, 1)  # Libraries print.
for line in sys.stdin:
    name, folder, arguments, options = json.loads(line)
    module, function = name.split(".")
    try:
        os.chdir(folder)
        reply = json.dumps({"result": getattr(importlib.import_module(module), function)(*arguments, **options)})
    except Exception:
        reply = json.dumps({"failure": traceback.format_exc()})
    print(reply, file=replies, flush=True)
