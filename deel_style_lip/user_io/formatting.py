"""Numbers as text, rounded to the side on which they are still true."""

import decimal


def upward(bound: float, digits: int = 7) -> str:
    """For an upper bound.

    >>> upward(1.00000001), upward(2.5e14, 4)
    ('1.000001', '2.500e+14')
    """
    return _rounded(bound, digits, decimal.ROUND_CEILING)


def downward(radius: float, digits: int = 4) -> str:
    """For a radius.

    >>> downward(0.29999)
    '0.2999'
    """
    return _rounded(radius, digits, decimal.ROUND_FLOOR)


def percent(share: float, up: bool = False) -> str:
    """Rounded down, unless `up`, so that a share that misses 90% never reads as 90%.

    >>> percent(0.899999), percent(0.9523)
    ('89.99%', '95.23%')
    """
    rounding = decimal.ROUND_CEILING if up else decimal.ROUND_FLOOR
    return f"{(100 * _exact(share)).quantize(decimal.Decimal('0.01'), rounding)}%"


def _rounded(value: float, digits: int, rounding: str) -> str:
    return f"{decimal.Context(digits, rounding).create_decimal(_exact(value)):g}"


def _exact(value: float) -> decimal.Decimal:
    return decimal.Decimal(repr(float(value)))
