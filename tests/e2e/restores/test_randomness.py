"""Each copy draws its own random numbers, unless the program chose the seed."""

import pytest

GENERATORS = {
    "random": ("import random as r", "r.seed(7)", "r.random()"),
    "numpy": ("import numpy.random as r", "r.seed(7)", "r.rand()"),
    "torch": ("import torch as r", "r.manual_seed(2**50)", "r.rand(2).tolist()"),
}


def draws_of_two_copies(app, code):
    server = app(code)
    first = server.get()
    assert server.kill_worker()["route"] == "snapshot"
    return first, server.get()


@pytest.mark.parametrize("seeded", [False, True])
@pytest.mark.parametrize("name", ["random", "numpy", pytest.param("torch", marks=pytest.mark.slow)])
def test_a_global_generator_is_reseeded_unless_the_program_seeded_it(app, name, seeded):
    load, seed, draw = GENERATORS[name]
    first, second = draws_of_two_copies(app, f"{load}\n{seed * seeded}\n{draw}\nanswer = lambda _: {draw}")
    assert (first == second) == seeded


def test_openssl_a_forked_child_and_seeds_that_a_fresh_start_would_not_repeat(app):
    code = """
        import multiprocessing, numpy, random, ssl, time
        state = random.getstate()
        random.seed(1)
        random.setstate(state)
        numpy.random.seed(int(time.time()))
        def draw():
            return [random.random(), numpy.random.rand(), ssl.RAND_bytes(8).hex()]
        pool = multiprocessing.get_context("fork").Pool(1)
        answer = lambda _: draw() + pool.apply(draw)
        answer("")
    """
    first, second = draws_of_two_copies(app, code)
    assert len({*first, *second}) == 12


def test_copies_of_a_node_server_draw_different_numbers(program, folder):
    (folder / "main.js").write_text("""
        const crypto = require("crypto");
        const { randomInt, randomUUID, webcrypto } = crypto;
        const draw = () => [Math.random(), randomInt(2 ** 40), randomUUID(), webcrypto.randomUUID()];
        const answer = (_, response) => response.end(JSON.stringify([process.env.NODE_OPTIONS, ...draw()]));
        require("http").createServer(answer).listen(process.env.PORT, "127.0.0.1");
    """)
    env = {"NODE_OPTIONS": "--no-warnings"}
    server = program(command=["node", "main.js"], cwd=folder, env=env, ready="/", recovery=["snapshot"])
    first = server.get()
    assert server.kill_worker()["route"] == "snapshot"
    second = server.get()
    assert first[0] == second[0] == env["NODE_OPTIONS"] and len({*first[1:], *second[1:]}) == 8
    assert 0 <= first[1] < 1 and 0 <= first[2] < 2**40
