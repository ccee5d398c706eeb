"""What the project's notebooks share."""

import pandas as pd
from sklearn.datasets import load_wine


def measurements(names: pd.DataFrame) -> pd.DataFrame:
    """A row for each sample, with its wine's name in place of scikit-learn's number."""
    return load_wine(as_frame=True).frame.merge(names, on="target").drop(columns="target")


def split(table: pd.DataFrame) -> tuple[pd.DataFrame, pd.Series]:
    return table.drop(columns="wine"), table["wine"]
