/* Only explicit conversions, so that no kernel can do arithmetic in float16 by accident. */
#pragma once

struct __half {
    _Float16 value;
    __half() = default;
    explicit __half(float wide) : value((_Float16)wide) {}
    explicit operator float() const { return value; }
};
