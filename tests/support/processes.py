"""Finds the processes that sureframe has started from this one."""

import contextlib

import psutil


def descendants():
    return set(psutil.Process().children(recursive=True))


def workers():
    """Workers are forked from a template, which is our child."""
    found = set()
    for child in psutil.Process().children():
        with contextlib.suppress(psutil.NoSuchProcess):
            if "sureframe.worker.start" in " ".join(child.cmdline()):
                found.update(child.children())
    return found


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
