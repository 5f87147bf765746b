import pytest

import jsparse

TINY = {"tokenizer": "bytes", "n_layer": 1, "n_embd": 16, "n_head": 2, "block_size": 8, "batch_size": 2}


@pytest.mark.slow
def test_a_run_goes_on_with_other_data_only_on_request_though_its_length_changes(tmp_path):
    def train(count, **settings):
        records = [{"q": "a", "completion": str(i)} for i in range(count)]
        return jsparse.train(data=records, out=tmp_path, resume=True, log=lines.append, **settings)

    lines = []
    train(4, columns={"prompt": "q"}, val_fraction=0, active_fraction=0.5, chunk_size=8, data_parallel=1, **TINY)
    with pytest.raises(ValueError, match="go on with `allow_changed_data`"):
        train(6)
    assert train(6, allow_changed_data=True).metrics[-1]["step"] == 3
    assert any("goes on with the new ones" in line for line in lines)
