from tests.zoo.tasks.conftest import image_folder, text_file  # noqa: F401
