from tests.zoo.tasks.conftest import cache, image_folder, text_file  # noqa: F401
