"""Command-line settings. bazel_skylib has the same, but it is not built into Bazel."""

def _bool_impl(_ctx):
    return []

bool_flag = rule(_bool_impl, build_setting = config.bool(flag = True))

def _enum_impl(ctx):
    if ctx.build_setting_value not in ctx.attr.values:
        fail("--%s must be one of %s, not %r" % (ctx.label, ctx.attr.values, ctx.build_setting_value))
    return []

enum_flag = rule(
    _enum_impl,
    attrs = {"values": attr.string_list(mandatory = True)},
    build_setting = config.string(flag = True),
)
