import pandas as pd
from hypothesis import given
from hypothesis import strategies as st

from tbrnet.features.runtime.csv_files import escape, read_csv, write_csv


@given(st.text("=+-@' \t\r\n\",a1", min_size=1))
def test_names_stay_text_and_read_back(tmp_path_factory, name):
    path = tmp_path_factory.getbasetemp() / "names.csv"
    write_csv(path, pd.DataFrame({"name": [name], "number": [-1]}))
    assert read_csv(path) == [{"name": name, "number": "-1"}]
    assert not escape(name).lstrip(" ").startswith(("=", "+", "-", "@", "\t", "\r"))
