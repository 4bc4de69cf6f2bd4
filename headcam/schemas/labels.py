"""The words in which clips are described. The three questions are the poster's."""

DIRECTIONS = (
    *("top", "top-right", "right", "bottom-right"),
    *("bottom", "bottom-left", "left", "top-left"),
)

QUESTIONS = {
    "camera_stability": ("Very Stable", "Stable", "Shaky", "Very Shaky"),
    "occlusion_type": ("Fully Occluded", "Partially Occluded", "Remains in View"),
    "scene_visibility": ("Excellent", "Good", "Fair", "Poor"),
}
