"""Runs a file of requests: `python -m fastdeploy_lite.entrypoints.openai.run_batch -i IN -o OUT`."""

import argparse
import asyncio
import dataclasses
import gc
import sys
from contextlib import closing
from functools import partial
from pathlib import Path

from msgspec.structs import replace
from tqdm import tqdm

from fastdeploy_lite.config import Config
from fastdeploy_lite.engine.client import EngineClient
from fastdeploy_lite.entrypoints.batch.files import BatchFiles
from fastdeploy_lite.entrypoints.launch import launch, start_calls
from fastdeploy_lite.entrypoints.serving.flags import ServerOptions
from fastdeploy_lite.errors import StartupError

# Enough that a slot is never idle, and few enough that a row's deadline is not spent in the queue.
ROWS_FOR_A_SLOT = 1.25
RERUN = "Run the same command again to resume."


async def run_rows(files: BatchFiles, options: ServerOptions, config: Config, engine: EngineClient) -> None:
    calls = dataclasses.replace(await start_calls(options, config, engine, "127.0.0.1"), one_call=0)
    # These import transformers, which `start_calls` does while the engine starts.
    from fastdeploy_lite.entrypoints.app import build_app
    from fastdeploy_lite.entrypoints.batch.rows import run_row

    # No row can know the id of another's response, so none is stored.
    app, rows = build_app(calls, replace(options, responses_store_mib=0)), files.remaining()
    engine_run = asyncio.create_task(engine.run(calls.metrics.observe_step))
    gc.freeze()

    async def work() -> None:
        for row in rows:
            line, failed = await run_row(app, row)
            if engine_run.done():
                raise OSError(engine_run.result())
            files.write(line, failed=failed)
            bar.update()
            await asyncio.sleep(0)  # a bad row never waits

    workers = min(options.max_concurrency, int(ROWS_FOR_A_SLOT * engine.limits.slots) + 1)
    with tqdm(desc="Rows", total=files.total, initial=files.done, mininterval=1) as bar:
        await asyncio.gather(*(work() for _ in range(workers)))


async def run(source: Path, target: Path, options: ServerOptions, config: Config) -> str | None:
    if config.splitwise_role != "mixed":
        raise StartupError("--splitwise-role is for the server; a batch is always mixed.")
    with BatchFiles(source, target, config.model) as files:
        if files.done < files.total:
            try:
                with closing(EngineClient(options.log_level)) as engine:
                    await run_rows(files, options, config, engine)
            except OSError as error:
                return f"Stopped after {files.done:,} rows: {str(error).rstrip('.')}. {RERUN}"
        print(f"{files.done - files.failed:,} rows succeeded and {files.failed:,} failed. See {target}.")
    return None


def main() -> None:
    parser = argparse.ArgumentParser(
        "python -m fastdeploy_lite.entrypoints.openai.run_batch",
        description=f"Runs a file of requests. {RERUN} Other flags are the server's.",
        allow_abbrev=False,
    )
    parser.add_argument("-i", "--input-file", "--input_file", type=Path, required=True, help="JSON Lines")
    parser.add_argument("-o", "--output-file", "--output_file", type=Path, required=True)
    paths, flags = parser.parse_known_args(sys.argv[1:])
    # A line for each request would break up the progress bar.
    launch(partial(run, paths.input_file, paths.output_file), ["--log-level", "warning", *flags])


if __name__ == "__main__":
    main()
