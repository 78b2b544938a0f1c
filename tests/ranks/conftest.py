import pytest
from pool import Ranks


def _pool(size):
    @pytest.fixture(scope="session")
    def pool(tmp_path_factory):
        ranks = Ranks(size, tmp_path_factory)
        yield ranks
        ranks.stop()

    return pool


two, three, four = _pool(2), _pool(3), _pool(4)
