// The stand-in's entry points for streams, captures and events.
#include <memory>
#include <optional>

#include "call.h"

namespace stand_in {

// Queued work shares the record, which may outlive its event.
struct Record {
  Stream* stream;
  std::optional<double> time{};
};

struct Event {
  int device;
  std::shared_ptr<Record> record{};
};

extern "C" {

int hipStreamCreate(Stream** stream) {
  return serve(__func__, [&](Call&) {
    device_at(current_device);
    *stream = &state().streams.emplace_back(Stream{current_device});
  });
}

int hipStreamSynchronize(Stream* stream) {
  return serve(__func__, [&](Call& call) {
    call.note("stream", stream);
    forbid_capture();
    find_stream(stream).drain();
  });
}

int hipStreamIsCapturing(Stream* stream, int* status) {
  return serve(__func__, [&](Call&) { *status = find_stream(stream).capture; });
}

int hipStreamBeginCapture(Stream* stream, int /*mode*/) {
  return serve(__func__, [&](Call&) {
    require(stream != nullptr, kCaptureUnsupported, "the null stream cannot be captured");
    require(find_stream(stream).capture == kNone, kIllegalState, "it is being captured");
    stream->capture = kActive;
  });
}

int hipStreamEndCapture(Stream* handle, Graph** graph) {
  return serve(__func__, [&](Call&) {
    Stream& stream = find_stream(handle);
    const Capture capture = std::exchange(stream.capture, kNone);
    Graph captured = std::exchange(stream.captured, {});
    require(capture != kNone, kIllegalState, "it is not being captured");
    require(capture == kActive, kCaptureInvalidated, "a forbidden call spoiled the capture");
    *graph = new Graph(std::move(captured));
  });
}

// A graph needs no instantiating here.
int hipGraphLaunch(const Graph* graph, Stream* stream) {
  return serve(__func__, [&](Call&) {
    for (const Work& work : *graph) find_stream(stream).submit(work);
  });
}

int hipEventCreate(Event** event) {
  return serve(__func__, [&](Call&) { *event = new Event{current_device}; });
}

int hipEventDestroy(Event* event) {
  return serve(__func__, [&](Call&) { delete event; });
}

int hipEventRecord(Event* event, Stream* handle) {
  return serve(__func__, [&](Call& call) {
    call.note("stream", handle);
    Stream& stream = find_stream(handle);
    require(event->device == stream.device, kInvalidHandle, "the event is another device's");
    event->record = std::make_shared<Record>(Record{&stream});
    stream.submit([record = event->record] {
      record->time = record->stream->clock;
      return 0.0;
    });
  });
}

int hipEventSynchronize(Event* event) {
  return serve(__func__, [&](Call&) {
    forbid_capture();
    const std::shared_ptr<Record>& record = event->record;
    while (record && !record->time && !record->stream->queue.empty()) record->stream->run_next();
  });
}

int hipEventQuery(Event* event) {
  return serve(__func__, [&](Call&) {
    forbid_capture();
    const std::shared_ptr<Record>& record = event->record;
    if (!record) return;
    Stream& stream = *record->stream;
    while (!record->time && !stream.queue.empty() && stream.next_start() <= host_clock) {
      stream.run_next();
    }
    require(record->time && *record->time <= host_clock, kNotReady, "the GPU has yet to reach it");
  });
}

int hipEventElapsedTime(float* milliseconds, const Event* start, const Event* stop) {
  return serve(__func__, [&](Call&) {
    require(start->record && stop->record, kInvalidHandle, "an event was never recorded");
    require(start->record->time && stop->record->time, kNotReady, "nobody waited for an event");
    // The relative errors of the first readings. A real one can make a short interval negative.
    static std::istringstream errors(setting("STAND_IN_TIME_ERRORS"));
    double error = 0;
    errors >> error;
    *milliseconds = static_cast<float>((*stop->record->time - *start->record->time) * (1 + error));
  });
}
}
}  // namespace stand_in
