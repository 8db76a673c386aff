"""The rule that packs the wheel."""

load(":flags.bzl", "FlagInfo")

def _wheel_impl(ctx):
    # A folder, since the file's name holds the version, which only pyproject.toml knows.
    dist = ctx.actions.declare_directory("dist")
    args = ctx.actions.args()
    args.add("--output", dist.path)
    args.add("--pyproject", ctx.file.pyproject)
    args.add("--tag", ctx.attr.tag)
    args.add("--cuda-version", ctx.attr.cuda_version[FlagInfo].value)
    for file in ctx.files.srcs:
        args.add_all("--file", [file, file.short_path])
    for target, name in ctx.attr.notices.items():
        args.add_all("--notice", target[DefaultInfo].files.to_list() + [name])
    ctx.actions.run(
        arguments = [args],
        executable = ctx.executable._make_wheel,
        inputs = ctx.files.srcs + ctx.files.notices + [ctx.file.pyproject, ctx.file.readme],
        mnemonic = "Wheel",
        outputs = [dist],
        progress_message = "Packing the wheel for " + ctx.attr.tag,
    )
    return [DefaultInfo(files = depset([dist]))]

wheel = rule(
    _wheel_impl,
    attrs = {
        "cuda_version": attr.label(providers = [FlagInfo]),
        "notices": attr.label_keyed_string_dict(
            allow_files = True,
            doc = "Each licence file, and its name in the wheel.",
        ),
        "pyproject": attr.label(allow_single_file = True),
        "readme": attr.label(allow_single_file = True),
        "srcs": attr.label_list(allow_files = True),
        "tag": attr.string(doc = "The Python, ABI and platform tags."),
        "_make_wheel": attr.label(default = "//tools:make_wheel", cfg = "exec", executable = True),
    },
)
