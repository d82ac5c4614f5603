#!/usr/bin/env bash
# Exports a model saved by PaddleNLP to a folder that the server loads.
# Usage: scripts/export_paddlenlp.sh MODEL OUTPUT [--lora ADAPTER] [--tokenizer FOLDER]
source "$(dirname "$0")/environment.sh"
prepare paddlenlp
exec "$root/.venv/paddlenlp/bin/python" "$root/scripts/export_paddlenlp.py" "$@"
