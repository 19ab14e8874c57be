"""Export the draft-tree walk of speculative decoding, as first written, and run it with ExecuTorch.

    pip install executorch
    python examples/draft_tree.py

The only addition is the bound on the depth. ExecuTorch has no `while_loop`, and a bounded loop needs none.
"""

import torch

import dynamo_polyfills  # noqa: F401

TREES = [
    (torch.tensor([-1, 0, 0, 1]), torch.tensor([0, 1, 1, 2])),
    (torch.tensor([-1, 0, 1, 2]), torch.tensor([0, 1, 2, 3])),
]


class TreePaths(torch.nn.Module):
    """For each leaf of a tree, the nodes from the root down to it."""

    def forward(self, parents: torch.Tensor, depths: torch.Tensor) -> torch.Tensor:
        size = parents.shape[0]
        paths = torch.full((size, size), -1)
        row = 0
        for node in range(size):
            if node not in parents:
                depth = depths[node].item()
                torch._check(depth < size)
                current = torch.tensor(node)
                for j in reversed(range(depth + 1)):
                    paths[row][j] = current
                    current = parents[current]
                row += 1
        return paths


def main() -> None:
    from executorch.exir import to_edge_transform_and_lower
    from executorch.runtime import Runtime

    exported = torch.export.export(TreePaths(), TREES[0])
    program = Runtime.get().load_program(to_edge_transform_and_lower(exported).to_executorch().buffer)
    for tree in TREES:
        (paths,) = program.load_method("forward").execute(tree)
        torch.testing.assert_close(paths, TreePaths()(*tree))
        print(paths)


if __name__ == "__main__":
    main()
