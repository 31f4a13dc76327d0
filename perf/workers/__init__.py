"""The scripts that contenders run. Each is started as a file, with `perf/` on its path."""
