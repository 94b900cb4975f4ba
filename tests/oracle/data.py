"""Writes tests/fixtures/data: rows as verl stores them. Needs pyarrow."""

from pathlib import Path

import pyarrow
import pyarrow.parquet

OUTPUT = Path(__file__).resolve().parents[1] / "fixtures" / "data"
ROWS = 3000  # more than DuckDB hands over at once


def main() -> None:
    rows = [
        {
            "data_source": "sums",
            "prompt": [{"role": "user", "content": f"{row % 10} + {row % 10} ≟"}],
            "reward_model": {"style": "rule", "ground_truth": str(row % 10 * 2)},
            "extra_info": {"last": row == ROWS - 1, "difficulty": float("nan")},
        }
        for row in range(ROWS)
    ]
    OUTPUT.mkdir(exist_ok=True)
    table = pyarrow.Table.from_pylist(rows)
    pyarrow.parquet.write_table(table, OUTPUT / "verl.parquet", row_group_size=ROWS // 2)


if __name__ == "__main__":
    main()
