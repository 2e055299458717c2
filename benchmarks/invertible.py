"""The semilinear recipe: errors, round trips, and the same operator on other meshes."""

import copy

import numpy as np

from benchmarks.common import configured, show, timed_fit
from lightning_dlrom.fields import draw
from recipes.semilinear import Semilinear

if __name__ == "__main__":
    model, data, options = configured("semilinear --data.backend embedded")
    timed_fit(model, data, options)
    trained, test, rows = model.surrogate(), data.load().inputs.splits["test"], []
    for cells in 2 ** np.arange(5, 12):
        solver = Semilinear(int(cells)).solver("embedded")
        op, norm = trained.on(solver.input_space, solver.output_space), solver.output_space.norm
        x = draw(Semilinear().law().sampler(solver.input_space), 0, test)
        u, predicted = np.array([solver(row) for row in x]), op(x, check=False)
        row = [
            int(cells),
            100 * np.mean(norm(predicted - u) / norm(u)),
            100 * np.mean(norm(op.inverse(u) - x) / norm(x)),
        ]
        finest = Semilinear(4096).solver("embedded")
        limit = trained.on(finest.input_space)(
            draw(Semilinear().law().sampler(finest.input_space), 0, test), check=False
        )
        row.append(
            np.mean(
                finest.output_space.norm(
                    np.array(
                        [
                            np.interp(finest.output_space.coordinates[:, 0], solver.output_space.coordinates[:, 0], p)
                            for p in predicted
                        ]
                    )
                    - limit
                )
                / norm(u)
            )
        )
        for kind, dtype in ((op, np.float64), (copy.deepcopy(op).float(), np.float32)):
            inputs = np.concatenate([x, 100 * x]).astype(dtype)
            row.append(np.max(norm(kind.inverse(kind(inputs, check=False)) - inputs) / norm(inputs)))
        rows.append(row)
    show("invertible", ["cells", "forward %", "inverse %", "from 4096 cells", "round trip, float64", "float32"], rows)
    print(trained.certificate.lower, trained.certificate.upper)
