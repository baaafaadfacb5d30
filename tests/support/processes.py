from contextlib import suppress

import psutil


def alive(processes):
    """Those of `processes` that still run. A zombie has ended, and only waits for its parent to notice."""
    running = []
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                running.append(process)
    return running


def working_in(folder):
    """Every process whose working directory is under `folder`, whoever its parent is by now."""
    found = psutil.process_iter(["cwd", "name"])
    return alive(process for process in found if (process.info["cwd"] or "").startswith(str(folder.resolve())))
