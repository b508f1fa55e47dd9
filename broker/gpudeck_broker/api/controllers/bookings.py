"""Routes for bookings. Maintenance is listed and cancelled here too, but planned by a drain."""

from litestar import Controller, Response, delete, get, post
from litestar.params import JSONBody

from gpudeck.models.booking import Booking, BookingPreflight, BookingRequest
from gpudeck_broker.api.guards import READERS, USERS
from gpudeck_broker.api.parameters import InjectedBroker, PathId, Timestamp
from gpudeck_broker.api.request import ApiRequest
from gpudeck_broker.api.responses import json_response
from gpudeck_broker.service import bookings


class BookingController(Controller):
    """Books cards for a period, and shows who has which."""

    @get("/bookings", roles=READERS)
    async def list_bookings(
        self,
        broker: InjectedBroker,
        request: ApiRequest,
        since: Timestamp = None,
        until: Timestamp = None,
    ) -> Response[list[Booking]]:
        """List bookings and maintenance by start time; with `since`, also those that have ended."""
        return json_response(await bookings.list_bookings(broker, request.privacy, since, until))

    @post("/bookings", roles=USERS, status_code=200)
    async def book(
        self, broker: InjectedBroker, request: ApiRequest, data: JSONBody[BookingRequest]
    ) -> Response[Booking | BookingPreflight]:
        """Book GPUs or, with `dry_run`, say what a booking would do."""
        act = bookings.preview if data.dry_run else bookings.book
        return json_response(await act(broker, request.user, data))

    @delete("/bookings/{booking_id:str}", roles=USERS, status_code=200)
    async def cancel_booking(
        self, broker: InjectedBroker, request: ApiRequest, booking_id: PathId
    ) -> Response[Booking]:
        """Cancel a booking or planned maintenance, or end one that is in progress."""
        return json_response(await bookings.cancel(broker, request.user, booking_id))
