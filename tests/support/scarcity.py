"""Wrappers that run a supervisor on a host that is short of something. They can be joined."""

NO_PRIVILEGES = ["setpriv", "--bounding-set=-all", "--inh-caps=-all"]


def small_disk(folder, size="64k"):
    folder.mkdir(parents=True)
    return ["unshare", "--mount", "sh", "-c", f'mount -t tmpfs -o size={size},mode=700 none "$0" && exec "$@"', folder]


class ScarceRam:
    """Under `wrapper`, /proc/meminfo says what `leave` was last given."""

    def __init__(self, file, nbytes):
        self._file = file
        self.wrapper = ["unshare", "--mount", "sh", "-c", 'mount --bind "$0" /proc/meminfo && exec "$@"', file]
        file.touch()
        self.leave(nbytes)

    def leave(self, nbytes):
        with self._file.open("r+") as file:  # so that a reader never finds it empty
            file.write(f"MemAvailable: {nbytes >> 10:12} kB\n")
