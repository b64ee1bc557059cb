from corelet.registry import DynamicMeta as DynamicMeta
