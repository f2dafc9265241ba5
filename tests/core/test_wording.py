from autoprec.core.wording import parameter_share


def test_a_small_share_of_the_parameters_does_not_read_as_zero():
    assert [parameter_share(share) for share in (0, 1e-5, 0.027)] == [
        "no parameters",
        "under 0.1% of the parameters",
        "2.7% of the parameters",
    ]
