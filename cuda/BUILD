config_setting(
    name = "enabled",
    flag_values = {"//:cuda": "true"},
    visibility = ["//:__subpackages__"],
)
