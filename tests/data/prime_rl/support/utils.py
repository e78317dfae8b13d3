import pkgutil

import a_tracker_that_is_not_installed


def import_object(dotted_path):
    return pkgutil.resolve_name(":".join(dotted_path.rsplit(".", 1)))
