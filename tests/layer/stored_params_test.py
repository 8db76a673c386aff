"""Users keep parameter trees in checkpoints, so these names and layouts must never change."""

import jax

import te_jax as te

E, H, F, SHARED = 3, 8, 5, 7


def test_names_and_layouts_of_the_parameters():
    config = te.MoEConfig(
        num_experts=E,
        hidden_size=H,
        expert_size=F,
        router=te.RouterConfig(top_k=2),
        use_expert_bias=True,
        use_router_bias=True,
        use_selection_bias=True,
        shared_expert_size=SHARED,
        use_shared_gate=True,
    )
    params = jax.eval_shape(lambda: te.init_moe(jax.random.key(0), config))
    leaves = jax.tree.leaves_with_path(params)
    assert [(jax.tree_util.keystr(path), leaf.shape) for path, leaf in leaves] == [
        (".router", (H, E)),
        (".experts.wi", (E, H, 2 * F)),
        (".experts.wo", (E, F, H)),
        (".experts.bi", (E, 2 * F)),
        (".experts.bo", (E, H)),
        (".router_bias", (E,)),
        (".selection_bias", (E,)),
        (".shared.wi", (H, 2 * SHARED)),
        (".shared.wo", (SHARED, H)),
        (".shared.bi", (2 * SHARED,)),
        (".shared.bo", (H,)),
        (".shared_gate", (H,)),
    ]
