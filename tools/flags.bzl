"""Command-line settings. bazel_skylib has the same, but it is not built into Bazel."""

FlagInfo = provider("What a setting was set to.", fields = ["value"])

def _flag_impl(ctx):
    return [FlagInfo(value = ctx.build_setting_value)]

bool_flag = rule(_flag_impl, build_setting = config.bool(flag = True))

# Given once, with commas between its items.
list_flag = rule(_flag_impl, build_setting = config.string_list(flag = True))

# Given once for each item.
repeatable_flag = rule(_flag_impl, build_setting = config.string_list(flag = True, repeatable = True))

def _enum_impl(ctx):
    if ctx.build_setting_value not in ctx.attr.values:
        fail("--%s must be one of %s, not %r" % (ctx.label, ctx.attr.values, ctx.build_setting_value))
    return _flag_impl(ctx)

enum_flag = rule(
    _enum_impl,
    attrs = {"values": attr.string_list(mandatory = True)},
    build_setting = config.string(flag = True),
)
