import psutil


def alive(pid):
    """A zombie is not: it has ended, whether or not anybody has reaped it."""
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
