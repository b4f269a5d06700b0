"""TensorBoard's entry point. An import error here would stop TensorBoard, so the plugin is imported only in `load`."""

from __future__ import annotations

import logging

from tensorboard.plugins import base_plugin


class DeepSeedLoader(base_plugin.TBLoader):
    """Adds the DeepSeed tab, or leaves it out with one warning."""

    def load(self, context: base_plugin.TBContext) -> base_plugin.TBPlugin | None:
        try:
            from .tensorboard_plugin import DeepSeedPlugin

            return DeepSeedPlugin(context)
        except Exception as error:  # noqa: BLE001 - TensorBoard must start even if DeepSeed's install is broken
            logging.getLogger("tensorboard").warning("The DeepSeed tab is off: %s: %s", type(error).__name__, error)
            return None
