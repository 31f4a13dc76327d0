"""Train an unedited TensorFlow script across MPI ranks. Most scripts never import this."""

TYPE_CHECKING = False  # `typing` is slow to import, and every process under a launcher comes here
if TYPE_CHECKING:
    from matex_comm.readers import DataSet
    from matex_comm.startup.api import alone, barrier, broadcast, local_rank, rank, size

__version__ = "0.1.0"
__all__ = ["DataSet", "alone", "barrier", "broadcast", "local_rank", "rank", "size"]


def __getattr__(name: str) -> object:
    if name not in __all__:
        raise AttributeError(f"module 'matex_comm' has no attribute {name!r}")
    from matex_comm import startup

    startup.engage()
    if name == "DataSet":
        from matex_comm.readers import DataSet

        return DataSet
    from matex_comm.startup import api

    return getattr(api, name)
