from .features.errors import UserError as UserError
